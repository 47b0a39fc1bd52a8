"""One version of a model inside a front end, and the chain of them that answers a request."""

import asyncio
import sys
import traceback
import types
from dataclasses import dataclass, field

import msgspec

from stoker.core.errors import ModelError
from stoker.core.lora import LoRARequest
from stoker.core.status import EngineInfo
from stoker.protocols.triton.pipeline import Pipeline
from stoker.protocols.triton.steps import Hook, Postprocessor, Preprocessor
from stoker.server.metrics.counters import Counters
from stoker.server.models.replica import Replica
from stoker.server.models.specs import HookSource, ModelSpec
from stoker.text.model_text import ModelText


@dataclass(eq=False)
class LoadedModel:
    spec: ModelSpec
    counters: Counters
    replicas: list[Replica] = field(default_factory=list)
    text: ModelText | None = None
    info: EngineInfo | None = None  # Of its first replica.
    preprocessor: Preprocessor | None = None
    postprocessor: Postprocessor | None = None
    load_seconds: float = 0.0
    is_held: bool = False
    num_users: int = 0
    is_idle: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def working_replicas(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.client.failure.done()]

    def set_text(self, text: ModelText) -> None:
        """An engine's model needs steps of its own if it takes or gives text."""
        self.text, spec = text, self.spec
        if text.tokenizer is None:
            return
        keeps = spec.keeps_special_tokens
        roles = {
            tensor.role
            for tensor in (*spec.signature.inputs.values(), *spec.signature.outputs.values())
        }
        if "text_input" in roles:
            hook = _load_hook(spec.hook, "preprocess")
            self.preprocessor = Preprocessor(text.tokenizer, keeps is not False, hook)
        if "text_output" in roles:
            hook = _load_hook(spec.hook, "postprocess")
            self.postprocessor = Postprocessor(text.tokenizer, not keeps, hook)


class Route:
    """The model that was asked for, and then its steps."""

    def __init__(self, chain: list[LoadedModel], adapter: LoRARequest | None = None) -> None:
        self.chain = chain
        self.adapter = adapter
        self.model = chain[0]
        self.engine = next((each for each in chain if each.spec.kind == "engine"), None)
        spec, behaviour = self.model.spec, self.model.spec.behaviour
        if self.engine is not None and spec.steps:
            own = self.engine.spec.behaviour
            behaviour = own
            if spec.kind == "bls":
                behaviour = msgspec.structs.replace(
                    spec.behaviour,
                    excludes_input=own.excludes_input,
                    max_beam_width=own.max_beam_width,
                )
        signature = spec.signature
        if adapter:
            signature = msgspec.structs.replace(signature, model=adapter.lora_name)
        self.pipeline = Pipeline(
            signature,
            spec.version,
            behaviour,
            spec.kind == "ensemble",
            next((each.preprocessor for each in chain if each.preprocessor), None),
            next((each.postprocessor for each in reversed(chain) if each.postprocessor), None),
        )


def _load_hook(source: HookSource | None, name: str) -> Hook | None:
    if source is None:
        return None
    module = types.ModuleType(f"stoker_hooks_{abs(hash(source))}")
    module.__file__ = source.path
    sys.modules[module.__name__] = module  # Dataclasses look their module up there.
    try:
        exec(compile(source.code, source.path, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == source.path
        ]
        where = f"{source.path}, line {lines[-1]}" if lines else source.path
        raise ModelError(f"{where}: {type(error).__name__}: {error}") from None
    if not callable(hook := getattr(module, name, None)):
        raise ModelError(f"{source.path} must define a function `{name}`.")
    return hook
