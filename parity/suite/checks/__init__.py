"""The JAX side of each kind of case: `check(setting, ...)` runs both sides and compares them."""
