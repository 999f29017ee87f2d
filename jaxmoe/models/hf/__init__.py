"""Hugging Face models: their configs, tensor names and files, read and written."""
