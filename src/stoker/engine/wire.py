"""The messages between front ends and an engine's process, and the sockets that carry them.

An engine pulls from one Unix socket, and so does each front end for each engine, in a folder that
only this user can enter. Request `r` belongs to front end `r % num_frontends`.
"""

import os
import tempfile
from collections.abc import Iterator
from itertools import pairwise

import zmq
from msgspec import Struct
from msgspec.structs import replace

from stoker.core.lora import Adapter
from stoker.core.plan import LAST_SAMPLED, Plan
from stoker.core.request import Deltas, Request
from stoker.core.status import EngineInfo, EngineStats

# One turn reads no more, so that a flood cannot keep the reader from its other work.
MAX_MESSAGES_PER_TURN = 1024

_MAX_TEMP_PATH_BYTES = 60  # A Unix socket's whole path is limited to about 100.
_NOBLOCK = int(zmq.NOBLOCK)


class Submit(Struct, array_like=True, tag=0):
    """Neighbours that share a prompt or rules send them once, and share them again on arrival."""

    requests: list[Request]
    repeats_rules: list[int] = []  # Indexes. A repeated prompt has no ids and no images.

    @classmethod
    def pack(cls, requests: list[Request]) -> "Submit":
        message = cls(requests[:1])
        for index, (before, request) in enumerate(pairwise(requests), 1):
            packed = replace(request)
            if request.prompt_ids is before.prompt_ids:
                packed.prompt_ids, packed.images = [], []
            if request.rules is not None and request.rules is before.rules:
                packed.rules = None
                message.repeats_rules.append(index)
            message.requests.append(packed)
        return message

    def unpack(self) -> list[Request]:
        requests = self.requests
        for before, request in pairwise(requests):
            if not request.prompt_ids:
                request.prompt_ids, request.images = before.prompt_ids, before.images
        for index in self.repeats_rules:
            requests[index].rules = requests[index - 1].rules
        return requests


class Cancel(Struct, array_like=True, tag=1):
    request_ids: list[int]


class Ready(Struct, array_like=True, tag=2):
    info: EngineInfo


class StepShape(Struct, frozen=True, array_like=True):
    """What the latest step held."""

    num_prompt_rows: int = 0
    num_prompt_tokens: int = 0
    num_decode_rows: int = 0

    @classmethod
    def of(cls, plan: Plan | None) -> "StepShape":
        if plan is None:
            return cls()
        decodes = int((plan.token_ids == LAST_SAMPLED).sum())
        return cls(len(plan.slots) - decodes, len(plan.token_ids) - decodes, decodes)


class Update(Struct, array_like=True, tag=3):
    """Times are `time.perf_counter`'s, which the processes of a host share."""

    deltas: Deltas
    started_ids: list[int]  # Requests that have got a slot, for the first time or after a pause.
    start_time: float
    end_time: float
    status: tuple[EngineStats, StepShape] | None


class Failed(Struct, array_like=True, tag=4):
    message: str


class Beat(Struct, array_like=True, tag=5):
    """An idle loop's sign of life. A router's hub also says what its workers can do."""

    problem: str | None = None  # Why it is not ready.
    adapter_names: list[str] = []


class CheckAdapter(Struct, array_like=True, tag=6):
    adapter: Adapter


class Profile(Struct, array_like=True, tag=7):
    seconds: float
    path: str


class ListPages(Struct, array_like=True, tag=20):
    """Answered with the `PageEvents` since this cursor."""

    cursor: int | None


class Workers(Struct, array_like=True, tag=21):
    """For a router's hub. Answered with its list of workers, as JSON."""

    action: str = "list"
    url: str = ""
    pool: str = ""


Errand = CheckAdapter | Profile | ListPages | Workers


class Ask(Struct, array_like=True, tag=8):
    """Gets one `Answer`. Its id comes from the same series as the front end's requests'."""

    id: int
    errand: Errand


class Answer(Struct, array_like=True, tag=9):
    id: int
    error: str | None = None
    data: bytes = b""


ToEngine = Submit | Cancel | Ask
FromEngine = Ready | Update | Failed | Beat | Answer


class Batching(Struct, frozen=True):
    """An idle engine waits so long for so many requests before it starts. A busy one never does."""

    delay_seconds: float = 0.0
    num_requests: int = 0


class Wiring(Struct, frozen=True):
    folder: str
    num_frontends: int
    engine_id: int = 0

    @property
    def engine_address(self) -> str:
        return f"ipc://{self.folder}/{self.engine_id}-engine"

    def frontend_address(self, index: int) -> str:
        return f"ipc://{self.folder}/{self.engine_id}-frontend{index}"


def split_deltas(deltas: Deltas, num_frontends: int) -> list[Deltas]:
    if num_frontends == 1:
        return [deltas]
    shares = [Deltas() for _ in range(num_frontends)]
    for request_id, token_id in zip(deltas.request_ids, deltas.token_ids, strict=True):
        share = shares[request_id % num_frontends]
        share.request_ids.append(request_id)
        share.token_ids.append(token_id)
    for finish in deltas.finishes:
        shares[finish.request_id % num_frontends].finishes.append(finish)
    for scores in deltas.scores:
        shares[scores.request_id % num_frontends].scores.append(scores)
    return shares


def private_folder() -> tempfile.TemporaryDirectory[str]:
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES
    return tempfile.TemporaryDirectory(
        prefix="stoker-", dir=None if is_short else "/tmp", ignore_cleanup_errors=True
    )


def open_inbox(context: zmq.Context, address: str) -> zmq.Socket:
    socket = context.socket(zmq.PULL)
    socket.setsockopt(zmq.RCVHWM, 0)
    socket.bind(address)
    return socket


def open_outbox(context: zmq.Context, address: str) -> zmq.Socket:
    """Sending never blocks or drops, even before the other side has bound its inbox."""
    socket = context.socket(zmq.PUSH)
    socket.setsockopt(zmq.SNDHWM, 0)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.RECONNECT_IVL, 20)
    socket.connect(address)
    return socket


def waiting_messages(inbox: zmq.Socket) -> Iterator[bytes]:
    try:
        for _ in range(MAX_MESSAGES_PER_TURN):
            yield inbox.recv(_NOBLOCK)
    except zmq.Again:
        return
