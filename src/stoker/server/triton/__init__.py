"""Triton's calls. `service` answers them, and the other modules carry them over HTTP and gRPC."""
