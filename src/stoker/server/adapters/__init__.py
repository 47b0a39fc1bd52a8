"""LoRA adapters in a server: those with a name, and those that Triton's clients send."""
