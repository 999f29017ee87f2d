"""Measurements of jaxmoe on GPUs. They run from a checkout, and are not installed with it."""
