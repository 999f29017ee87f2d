"""The cases of `python -m parity`, and the JAX models that they run."""
