"""Trains a model from a config."""
