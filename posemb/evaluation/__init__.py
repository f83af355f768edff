"""Measures a trained model at many lengths. docs/evaluation.md defines the protocols."""
