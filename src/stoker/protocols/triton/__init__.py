"""Triton Inference Server's v2 protocol, with the tensors of its TensorRT-LLM back end."""
