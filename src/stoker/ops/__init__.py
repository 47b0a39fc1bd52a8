"""Each operation's PyTorch reference, its kernels and their tactics."""
