"""Text in, NumPy out."""
