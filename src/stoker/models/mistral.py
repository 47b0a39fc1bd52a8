"""Mistral: Llama with a sliding window."""

from stoker.layers import Settings
from stoker.models.llama import Llama


class Mistral(Llama):
    defaults = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 2**17}

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.windows = config.windows([True] * self.num_layers)
