"""The `posemb` command."""
