"""One file for each producer of quantized checkpoints: its settings, and its tensors."""
