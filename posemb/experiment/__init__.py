"""Joins the computing of training and evaluation to a config and a folder."""
