"""The built-in evaluators. Each module holds one, and its name is the protocol's."""
