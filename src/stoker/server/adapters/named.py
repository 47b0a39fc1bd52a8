"""Finds and checks the adapters that clients choose by name."""

from collections.abc import Sequence
from pathlib import Path

from stoker.checkpoint.peft import CONFIG_FILE
from stoker.core.checks import quoted
from stoker.core.errors import ConfigError, RequestError
from stoker.core.lora import Adapter, LoraConfig, LoRARequest

_MAX_NAME_LENGTH = 256
_TRITON_NAMES = ("ensemble", "tensorrt_llm", "tensorrt_llm_bls", "preprocessing", "postprocessing")


def list_adapters(pairs: Sequence[str], folders: Sequence[Path]) -> dict[str, str]:
    """From --lora and --lora-dir: each name's path."""
    found = []
    for pair in pairs:
        name, _, path = map(str.strip, pair.partition("="))
        if not name or not path:
            raise ConfigError(f"--lora takes NAME=PATH, not {quoted(pair)}.")
        found.append((name, path))
    for folder in folders:
        found += [(path.name, str(path)) for path in adapter_folders(folder.expanduser())]
    paths: dict[str, str] = {}
    for name, path in found:
        if paths.setdefault(name, path) != path:
            raise ConfigError(f"Two adapters are called {quoted(name)}: {paths[name]} and {path}.")
    return paths


def adapter_folders(folder: Path) -> list[Path]:
    """The folder itself if it is an adapter, and otherwise the folders in it."""
    if (folder / CONFIG_FILE).is_file():
        return [folder.absolute()]
    try:
        inner = [path.absolute() for path in sorted(folder.iterdir()) if path.is_dir()]
    except OSError as error:
        raise ConfigError(f"Cannot read the adapters in {folder}: {error.strerror}.") from None
    inner = [x for x in inner if not x.name.startswith((".", "__")) and x.name != "lost+found"]
    if not inner:
        raise ConfigError(f"{folder} holds no adapter. Give each one a folder inside it.")
    return inner


def resolve_named(name: str, path: str, served_name: str, config: LoraConfig | None) -> Adapter:
    """Checks all but the tensors. It may download."""
    from stoker.api.adapters import resolve_adapter

    # Routers read a list of names with commas between them.
    if not 0 < len(name) <= _MAX_NAME_LENGTH or not name.isprintable() or "," in name:
        raise RequestError(
            f"An adapter cannot be called {quoted(name)}. Use 1 to {_MAX_NAME_LENGTH} printable "
            "characters, and no comma."
        )
    if name in (served_name, *_TRITON_NAMES):
        raise RequestError(f"{quoted(name)} is a model's name. Give the adapter another.")
    try:
        return resolve_adapter(LoRARequest(name, 0, path), config)
    except (RequestError, OSError, ValueError) as error:
        raise RequestError(f"The adapter {quoted(name)} cannot be used. {error}") from None
