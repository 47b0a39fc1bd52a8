"""OpenAI's HTTP API, translated to and from the engine's requests."""
