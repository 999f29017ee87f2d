"""Comparing arrays and modules, within tolerances that each have a reason."""
