"""A model's sizes, from a family that builds it with no weights at all."""

from stoker.layers.decoder import Family
from stoker.layers.source import CountingSource
from stoker.ops.operands import Linear


class Census:
    def __init__(self, family: Family) -> None:
        source = CountingSource()
        embedding = family.embedding(source)
        self.in_embedding = source.num_weights
        self.blocks = [family.block(source, index) for index in range(family.num_layers)]
        self.in_blocks = source.num_weights - self.in_embedding
        family.head(source, embedding)
        family.final_norm(source)
        self.total = source.num_weights
        self._counts = source.counts

    def in_matrix(self, linear: Linear) -> int:
        assert linear.origin is not None
        return sum(self._counts[f"{name}.weight"] for name in linear.origin.widths)
