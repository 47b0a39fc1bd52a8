"""`stoker convert`: writes a Llama in TensorRT-LLM's checkpoint format."""
