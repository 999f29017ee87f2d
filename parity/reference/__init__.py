"""The PyTorch side of every comparison. It shares no code with jaxmoe.

`launch` and `specs` import no torch, so the process that runs JAX never has to.
"""
