"""Offline tools built on the Python interface."""
