"""From users' files to batches that depend only on the seed and the step."""

from jaxmoe.data.batches import Dataset, load_dataset

__all__ = ["Dataset", "load_dataset"]
