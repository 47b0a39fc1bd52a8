"""Prometheus metrics under Stoker's, Triton's and the routers' names."""
