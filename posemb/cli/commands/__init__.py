"""One command per file, with its summary as the docstring.

Each imports its work inside `run`, so that `--help` is instant and a report starts no JAX.
"""
