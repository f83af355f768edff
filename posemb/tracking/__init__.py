"""Mirrors runs and reports to wandb. The files are the record."""
