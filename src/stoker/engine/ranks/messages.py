"""What the leader and a follower say to each other, on two sockets.

Threads of their own use the *watch* socket, so signs of life pass however long a step takes. The
loop uses the *work* socket. Tensors inside a step do not pass through either.
"""

from dataclasses import fields
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, structs
from msgspec.msgpack import Ext

from stoker.core.config import EngineConfig
from stoker.core.plan import Plan

BEAT_SECONDS = 0.25
JOIN_SECONDS = 600  # For every host's processes to start.
# While a process starts, imports and compilers keep its other threads waiting.
START_UP_PATIENCE = 12


class Beat(Struct, array_like=True, tag=0):
    is_ready: bool  # A follower has imported PyTorch, or the leader has finished starting.


class Start(Struct, array_like=True, tag=1):
    config: EngineConfig
    work_address: str
    store: str | tuple[str, int]  # A file, or a host and a port.


class End(Struct, array_like=True, tag=2):
    error: str | None


Watch = Beat | Start | End

_ARRAY, _TENSOR = 0, 1
_LEADERS_OWN = ("wishes", "ended_outputs")
_PLAN_TYPES = {field.name: field.type for field in fields(Plan) if field.name not in _LEADERS_OWN}


def plan_fields(plan: Plan) -> dict[str, Any]:
    """Without what only sampling needs, some of which cannot cross a socket."""
    values = {name: getattr(plan, name) for name in _PLAN_TYPES}
    values["admitted"] = [
        (slot, structs.replace(request, rules=None, output_detail=None))
        for slot, request in plan.admitted
    ]
    return {name: x for name, x in values.items() if isinstance(x, np.ndarray) or x}


def read_work(values: Any) -> Any:
    """A plan from its fields. Moves need no reading."""
    if not isinstance(values, dict):
        return values
    typed: dict[str, Any] = {
        name: x if isinstance(x, np.ndarray) else msgspec.convert(x, _PLAN_TYPES[name])
        for name, x in values.items()
    }
    return Plan(**typed)


def _encode_array(x: Any) -> Any:
    if isinstance(x, np.generic):
        return x.item()
    if isinstance(x, np.ndarray):
        return Ext(_ARRAY, msgspec.msgpack.encode((x.dtype.str, x.shape, x.tobytes())))
    import torch

    octets = x.contiguous().view(torch.uint8).numpy().tobytes()
    return Ext(_TENSOR, msgspec.msgpack.encode((str(x.dtype), tuple(x.shape), octets)))


def _decode_array(code: int, data: memoryview) -> Any:
    dtype, shape, octets = msgspec.msgpack.decode(data, type=tuple[str, list[int], bytearray])
    if code == _ARRAY:
        return np.frombuffer(octets, dtype).reshape(shape)
    import torch

    return torch.frombuffer(octets, dtype=getattr(torch, dtype.removeprefix("torch."))).view(shape)


encode_work = msgspec.msgpack.Encoder(enc_hook=_encode_array).encode
decode_work = msgspec.msgpack.Decoder(ext_hook=_decode_array).decode
