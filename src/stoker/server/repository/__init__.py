"""Reads and writes Triton's model repositories."""
