"""`python -m parity model`: a Hugging Face checkpoint in jaxmoe and in transformers."""
