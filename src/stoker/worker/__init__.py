"""Runs plans on a device: step inputs, graphs, the sampler and KV storage."""
