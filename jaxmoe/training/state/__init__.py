"""The training state: how devices hold it, and its way to and from a checkpoint."""
