"""Separates a chat model's output into thinking, text and tool calls, as it streams."""
