"""Qwen2 adds biases to Llama's queries, keys and values. Qwen3 norms each head instead."""

from stoker.layers import Block, Settings, Source
from stoker.models.llama import Llama


class _Qwen(Llama):
    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        if config.flag("use_sliding_window", False):
            first = config.number("max_window_layers", 28)
            self.windows = config.windows([index >= first for index in range(self.num_layers)])


class Qwen2(_Qwen):
    defaults = {"sliding_window": 4096, "max_position_embeddings": 32768}

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.qkv_bias, self.attention_bias = True, False


class Qwen3(_Qwen):
    defaults = Qwen2.defaults | {"head_dim": 128}

    def block(self, source: Source, index: int) -> Block:
        block = super().block(source, index)
        block.head_norms = self.head_norms(source, block)
        return block
