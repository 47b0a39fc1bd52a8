"""Sizes a deployment from a config alone."""
