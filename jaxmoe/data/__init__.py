"""From users' files to batches that depend only on the seed and the step.

Nothing is imported here, so that a config's `[data]` table is checked before JAX loads.
"""
