"""Figures and tables, from result files alone: a report never runs a method's code."""
