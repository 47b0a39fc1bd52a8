"""A model that a client can call, with the steps that it resolves to at this moment."""

from dataclasses import dataclass

from msgspec import Struct

from stoker.protocols.job import Json
from stoker.protocols.triton.signature import Signature
from stoker.protocols.triton.steps import Postprocessor, Preprocessor
from stoker.protocols.triton.tensors import InferRequest

_NO_SEQUENCE = {"sequence_end": False, "sequence_id": 0, "sequence_start": False}


class Behaviour(Struct, frozen=True, kw_only=True):
    """What a config says about replies."""

    is_decoupled: bool = False
    allows_infer: bool = True  # Triton refuses it for decoupled models.
    excludes_input: bool = False
    accumulates_text: bool = False  # Each streamed response repeats the text so far.
    max_beam_width: int | None = None


@dataclass(frozen=True)
class Pipeline:
    signature: Signature
    version: int
    behaviour: Behaviour
    is_ensemble: bool
    preprocessor: Preprocessor | None
    postprocessor: Postprocessor | None

    @property
    def has_hook(self) -> bool:
        return any(step and step.hook for step in (self.preprocessor, self.postprocessor))

    def response_head(self, request: InferRequest) -> Json:
        head: Json = {"id": request.id} if request.id else {}
        head |= {"model_name": self.signature.model, "model_version": str(self.version)}
        return head | {"parameters": _NO_SEQUENCE} if self.is_ensemble else head
