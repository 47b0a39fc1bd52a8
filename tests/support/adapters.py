"""Adapters written by PEFT."""

import torch

from tests.support.oracle import load_oracle


def save_adapter(base, folder, *, seed=None, oracle=None, **options):
    """Returns the adapted model. With no seed, each matrix holds sin(0)/10, sin(1)/10 and so on."""
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(
        oracle or load_oracle(base), LoraConfig(**{"r": 4, "lora_alpha": 8} | options)
    )
    generator = torch.Generator().manual_seed(seed or 0)
    for name, weight in model.named_parameters():
        if "lora_" in name and seed is None:
            weight.data = torch.arange(weight.numel()).sin().view_as(weight) / 10
        elif "lora_" in name:
            weight.data = torch.randn(weight.shape, generator=generator) / 10
    model.save_pretrained(folder)
    return model.eval()
