"""What a context server tells a generation server, so that it can read a prompt's pages."""

import hmac
import os

import msgspec
from msgspec import Struct

from stoker.core.errors import StokerError

KEY_VARIABLE = "STOKER_KV_TRANSFER_KEY"
TOKEN_BYTES = 16


class TransferError(StokerError):
    """The prompt is then computed where it is needed."""


class LayerMap(Struct, frozen=True, array_like=True):
    """One rank's cache for one layer: [parts, pages, heads, head bytes]."""

    name: str
    signature: str  # Caches with the same one hold the same things in the same way.
    address: int
    num_parts: int
    num_pages: int
    first_head: int
    num_heads: int
    head_bytes: int
    is_draft: bool


class RankMap(Struct, frozen=True, array_like=True):
    agent: bytes  # NIXL's metadata.
    gpu: int | None
    layers: list[LayerMap]


class Offer(Struct, frozen=True, array_like=True):
    """The pages are kept for as long as `token` lies at `token_address` in the first rank."""

    ranks: list[RankMap]
    pages: list[int]
    last_key: bytes  # In the prefix index. It stands for the tokens, the tenant and the adapter.
    token: bytes
    token_address: int


class Fetch(Struct, frozen=True, array_like=True):
    """Has each rank read its part of the offer's last pages into `targets`."""

    id: int
    offer: Offer
    targets: list[int]
    seconds: float


def seal(offer: Offer) -> bytes:
    """An offer passes through clients, and a forged one could read or poison others' pages."""
    data = msgspec.msgpack.encode(offer)
    return _signature(data) + data


def unseal(sealed: bytes) -> Offer:
    signature, data = sealed[:32], sealed[32:]
    if not hmac.compare_digest(signature, _signature(data)):
        raise TransferError(f"the offer is damaged, or the servers' {KEY_VARIABLE} differ")
    try:
        return msgspec.msgpack.decode(data, type=Offer)
    except msgspec.DecodeError:
        raise TransferError("the offer is from another release of Stoker") from None


def _signature(data: bytes) -> bytes:
    return hmac.digest(os.fsencode(os.environ.get(KEY_VARIABLE, "")), data, "sha256")
