"""Anthropic's Messages API, translated to and from the engine's requests."""
