"""OpenAI's API, translated to and from the engine's requests."""
