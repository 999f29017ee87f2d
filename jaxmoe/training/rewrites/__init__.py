"""Changes to the traced step, where the arithmetic that autodiff writes is not good enough."""
