"""NeMo's and Megatron's checkpoints of Llama-style models, rewritten as Hugging Face folders."""
