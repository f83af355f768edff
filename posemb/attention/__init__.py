"""Attention in linear memory. docs/architecture.md describes the paths."""
