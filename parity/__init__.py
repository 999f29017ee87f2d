"""Compare jaxmoe with PyTorch: `python -m parity`."""
