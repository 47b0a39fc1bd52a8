"""Cuts or pads a model's vocabulary, so that it reads the ids and fills the logits of another."""

import torch
from torch import Tensor

from stoker.layers.decoder import Decoder
from stoker.layers.formats import plain_weight, select_outputs
from stoker.ops.operands import Linear


def resize_vocabulary(model: Decoder, vocab_size: int) -> None:
    """In place, before a back end has prepared the head. Every weight keeps its format."""
    embedding, head = model.embedding, model.head
    is_tied = head.weight is embedding.tokens
    ids = torch.arange(vocab_size, device=embedding.tokens.device)
    if vocab_size > len(embedding.tokens):
        ids[len(embedding.tokens) :] = _blandest_token(head, embedding.tokens.dtype)
    model.head = select_outputs(head, ids)
    model.head.reader = head.reader
    embedding.tokens = model.head.weight if is_tied else embedding.tokens[ids]
    for block in model.blocks:
        block.select_tokens(ids)


def _blandest_token(head: Linear, dtype: torch.dtype) -> Tensor:
    """The one whose logit stays nearest the mean of all, so that its copies are seldom drawn.

    Rows of zeros would not do: some models' logits are all far below zero.
    """
    weight = plain_weight(head, dtype)
    return (weight - weight.mean(0)).norm(dim=1).argmin()
