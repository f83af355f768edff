"""A run's folder: what it holds, what it means, and how it is opened."""
