"""All that is needed to serve one version of a model. Equal specs need no reload."""

from typing import Any, Literal, Protocol

from msgspec import Struct

from stoker.core.config import EngineConfig
from stoker.engine.wire import Batching
from stoker.protocols.triton.pipeline import Behaviour
from stoker.protocols.triton.signature import Signature
from stoker.text.model_text import TextSource

Kind = Literal["engine", "ensemble", "bls", "preprocessing", "postprocessing"]


class Step(Struct, frozen=True):
    name: str
    version: int | None = None  # None is the latest.


class QueuePolicy(Struct, frozen=True, kw_only=True):
    max_size: int = 0  # 0 is unlimited, here and in the next.
    timeout_seconds: float = 0.0
    allows_shorter_timeout: bool = False
    default_priority_level: int = 0  # Triton's, where 1 is the highest. 0 is below them all.


class HookSource(Struct, frozen=True):
    path: str
    code: str


class ModelSpec(Struct, frozen=True, kw_only=True):
    name: str
    version: int
    kind: Kind
    config: dict[str, Any]  # In Triton's JSON form.
    signature: Signature
    behaviour: Behaviour = Behaviour()
    steps: list[Step] = []  # Of an ensemble or a BLS model, in order.
    text: TextSource | None = None
    files_stamp: str = ""  # Changes with the weights' or the tokenizer's files.
    keeps_special_tokens: bool | None = None  # Added to a prompt, or left in an output.
    hook: HookSource | None = None
    replicas: list[EngineConfig] = []
    weight_bytes: int = 0  # On disk.
    batching: Batching = Batching()
    queue: QueuePolicy = QueuePolicy()
    task_folders: dict[str, str] = {}  # Adapters, by Triton's task id.
    notes: list[tuple[int, str]] = []  # To log at load, with their levels.


class Source(Protocol):
    """Where a server's models come from. Its methods may block."""

    def names(self) -> list[str]: ...

    def read(self, name: str, config_json: str | None = None) -> list[ModelSpec]:
        """The versions that the model's policy selects. Raises `StokerError`."""

    def stamp(self, name: str) -> str:
        """Changes whenever the model's folder does."""
