"""Benchmarks: of an engine in this process, and of any OpenAI-compatible server."""
