"""The parts that model families share. These names are public, for families of your own."""

from stoker.layers.alibi import alibi_slopes
from stoker.layers.block import Block, Mlp, SharedExpert
from stoker.layers.decoder import DraftLayer, Embedding, Family, split_heads
from stoker.layers.formats import reorder_outputs
from stoker.layers.rotary import read_rotary
from stoker.layers.settings import Settings
from stoker.layers.source import Source
from stoker.ops.operands import Norm

__all__ = [
    "Block",
    "DraftLayer",
    "Embedding",
    "Family",
    "Mlp",
    "Norm",
    "Settings",
    "SharedExpert",
    "Source",
    "alibi_slopes",
    "read_rotary",
    "reorder_outputs",
    "split_heads",
]
