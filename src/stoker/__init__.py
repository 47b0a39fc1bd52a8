"""Quantize, tune and serve large language models."""
