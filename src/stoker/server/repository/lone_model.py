"""The stock repository around one model, for `stoker serve MODEL`. It needs no files."""

from pathlib import Path
from typing import Any

from stoker.core.config import EngineConfig
from stoker.protocols.triton.pipeline import Behaviour
from stoker.protocols.triton.stock import stock_configs
from stoker.server.models.specs import Kind, ModelSpec, QueuePolicy, Step
from stoker.server.repository.signatures import read_signature
from stoker.server.repository.weights import refuse_nvidia_engines
from stoker.text.chat_template import read_custom_template
from stoker.text.model_text import TextSource

_KINDS: dict[str, Kind] = {
    "preprocessing": "preprocessing",
    "tensorrt_llm": "engine",
    "postprocessing": "postprocessing",
    "ensemble": "ensemble",
    "tensorrt_llm_bls": "bls",
}


class LoneModel:
    def __init__(
        self, config: EngineConfig, tokenizer: str | None, chat_template: Path | None
    ) -> None:
        refuse_nvidia_engines(Path(config.model).expanduser())
        template = None if chat_template is None else read_custom_template(chat_template)
        self._config = config
        self._text = TextSource.resolve(
            config.model,
            config.revision,
            tokenizer=tokenizer,
            chat_template=template,
            media=config.media_access,
        )

    def names(self) -> list[str]:
        return list(_KINDS)

    def stamp(self, name: str) -> str:
        return ""

    def read(self, name: str, config_json: str | None = None) -> list[ModelSpec]:
        kind, config = _KINDS[name], stock_configs()[name]
        fields: dict[str, Any] = {"text": self._text}
        if kind == "engine":
            fields["replicas"] = [self._config]
            fields["queue"] = QueuePolicy(allows_shorter_timeout=True)
        elif kind in ("ensemble", "bls"):
            fields = {"steps": list(map(Step, list(_KINDS)[:3]))}
        # With no config to say which a team's clients expect, both streams and `infer` work.
        behaviour = Behaviour(is_decoupled=kind not in ("preprocessing", "postprocessing"))
        signature = read_signature(config, kind)
        spec = ModelSpec(
            name=name,
            version=1,
            kind=kind,
            config=config,
            signature=signature,
            behaviour=behaviour,
            **fields,
        )
        return [spec]
