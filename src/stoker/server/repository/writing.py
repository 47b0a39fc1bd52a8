"""Writes a repository for a model."""

import os
from pathlib import Path

import yaml

from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError
from stoker.core.extras import require_triton_extra
from stoker.protocols.triton.stock import stock_configs
from stoker.server.repository import model_yaml
from stoker.server.repository.model_folder import CONFIG_NAME
from stoker.server.repository.weights import refuse_nvidia_engines
from stoker.text.model_text import ModelText, TextSource


def write_repository(
    root: Path, engine: EngineConfig, *, tokenizer: str | None, is_decoupled: bool
) -> None:
    require_triton_extra("stoker repository init")
    from stoker.server.repository.pbtxt import format_config

    if engine.verify_key or engine.trust_engine:
        raise ConfigError(
            "A repository cannot hold --verify-key or --trust-engine. Give it to serve."
        )
    configs = stock_configs(is_decoupled=is_decoupled)
    for name in configs:
        if os.path.lexists(root / name):
            raise ConfigError(f"{root / name} exists already. Choose another folder.")
    refuse_nvidia_engines(Path(engine.model).expanduser())
    text = TextSource.resolve(engine.model, engine.revision, tokenizer=tokenizer)
    ModelText(text)  # So that a model without a tokenizer is refused now, not when it is served.
    is_pinned = tokenizer is None and engine.revision is not None
    tokenizer_dir = _portable(text.model_folder if is_pinned else tokenizer or engine.model)
    parameters = {
        "preprocessing": {"tokenizer_dir": tokenizer_dir, "add_special_tokens": "true"},
        "postprocessing": {"tokenizer_dir": tokenizer_dir, "skip_special_tokens": "true"},
        "tensorrt_llm": {
            "gpt_model_path": _portable(engine.model),
            "exclude_input_in_output": "true",
        }
        | ({"tokenizer_dir": tokenizer_dir} if tokenizer else {}),
    }
    arguments = model_yaml.arguments_for(engine, EngineConfig(model=engine.model))
    try:
        for name, config in configs.items():
            values = parameters.get(name, {}).items()
            config["parameters"] = {key: {"string_value": value} for key, value in values}
            (root / name / "1").mkdir(parents=True)
            (root / name / CONFIG_NAME).write_text(format_config(config), encoding="utf-8")
        if arguments:
            path = root / "tensorrt_llm" / "1" / model_yaml.FILE_NAME
            path.write_text(yaml.safe_dump(arguments), encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {error.filename}: {error.strerror}.") from None


def _portable(model: str) -> str:
    """A folder must be found from wherever the server starts. A Hub name stays one."""
    path = Path(model).expanduser()
    return os.path.abspath(path) if path.is_dir() else model
