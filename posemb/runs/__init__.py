"""A run's folder, which is the record, and wandb, which mirrors it."""
