"""What a router and a worker say to each other over one WebSocket, as MessagePack.

The router sends `wire.Submit`, with one prompt's sequences in each, and `wire.Cancel`.
"""

from msgspec import Struct

import stoker
from stoker.core.request import Deltas
from stoker.core.status import EngineInfo, EngineStats
from stoker.engine import wire
from stoker.scheduler.journal import PageEvents

LINK_PATH = "/admin/link"
TEXT_PATH = "/admin/link/text"

VERSION_HEADER = "X-Stoker-Version"
VERSION = stoker.__version__  # Requests cross as they are, and may change with any release.


class Status(Struct, array_like=True, tag="status"):
    """The first message, and then one whenever something in it has changed."""

    identity: str  # Of the model's name and text files.
    info: EngineInfo
    stats: EngineStats
    adapters: dict[str, bytes]  # Each name's key in the prefix index.
    num_routed: int  # How many of the sequences in `stats` are this router's.
    problem: str | None  # Why it takes no requests now.


class Progress(Struct, array_like=True, tag="progress"):
    deltas: Deltas
    started_ids: list[int]
    # Requests that it cannot go on with, though another worker may, and why. None if it was not
    # ready when they came. A `Status` as new as these comes first.
    lost: dict[int, str | None]
    started_seconds_ago: float = 0.0  # A start is heard of only once its step has ended.


ToWorker = wire.Submit | wire.Cancel
FromWorker = Status | Progress | PageEvents
