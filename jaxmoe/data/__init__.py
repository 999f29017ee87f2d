"""The data pipeline: from users' files to batches that depend only on the seed and the step.

The stages are finding files (files, hub, splits), parsing them (formats, readers, records,
token_files), tokenizing (documents, chat), holding out (holdout), and making rows (corpus, packing,
batches). `sources` joins them.

Nothing is imported here, so that a config's `[data]` table is checked before JAX loads.
"""
