"""Plumbing that knows nothing of position embeddings: files, processes, devices and the console."""
