"""Fills in the `${placeholders}` of NVIDIA's templates, in one config or a whole repository."""

import contextlib
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from stoker.checkpoint.files import read_text
from stoker.core.checks import quoted
from stoker.core.errors import ConfigError, StokerError
from stoker.server.repository.model_folder import CONFIG_NAME

# fill_template.py fills these in even when it is not asked to.
_DEFAULT_VALUES = {"max_queue_size": "0", "max_queue_delay_microseconds": "0"}
_PLACEHOLDER = r"\$(?:\{(\w+)\}|(\w+))"
_PIECES = re.compile(rf'#.*|"(?:[^"\\\n]|\\.)*"|{_PLACEHOLDER}')


def fill_templates(path: Path, substitutions: str) -> dict[Path, str]:
    """The new text of each config at `path`. Every name must be a placeholder in one of them."""
    texts, values = _read_configs(path), _read_substitutions(substitutions)
    present = _names_in(texts.values())
    for name in values:
        if name not in present:
            left = ", ".join(sorted(present)) or "none"
            raise ConfigError(f"{path} has no placeholder {quoted(name)}. It has: {left}.")
    return {each: _filled(text, _DEFAULT_VALUES | values) for each, text in texts.items()}


def how_to_fill(model_folder: Path, placeholder: str) -> str:
    """Advice for a parameter that is unset. One command fills in all that a load will need."""
    root = model_folder.parent
    with contextlib.suppress(StokerError):
        if placeholder in _names_in(_read_configs(model_folder).values()):
            present = _names_in(_read_configs(root).values())
            pairs = [f"{name}:MODEL" for name in ("engine_dir", "tokenizer_dir") if name in present]
            return f"Run: stoker repository fill -i {shlex.quote(str(root))} {','.join(pairs)}"
    return f"Set it among the parameters in {model_folder / CONFIG_NAME}."


def replace_file(path: Path, text: str) -> None:
    """In one step and only if it changes, since a server may be polling it."""
    if read_text(path) == text:
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.new")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.chmod(path.stat().st_mode)
        draft.replace(path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def _read_configs(path: Path) -> dict[Path, str]:
    paths = [path]
    if path.is_dir():
        paths = [*path.glob(CONFIG_NAME), *sorted(path.glob(f"[!.]*/{CONFIG_NAME}"))]
        if not paths:
            raise ConfigError(f"There is no {CONFIG_NAME} in {path}, nor in its folders.")
    return {each: read_text(each) for each in paths}


def _names_in(texts: Iterable[str]) -> set[str]:
    return {braced or bare for text in texts for braced, bare in re.findall(_PLACEHOLDER, text)}


def _filled(text: str, values: dict[str, str]) -> str:
    """Inside a string, a value is escaped, so that it reads back as it was given."""

    def fill_piece(piece: re.Match[str]) -> str:
        def fill(match: re.Match[str]) -> str:
            value = values.get(match[1] or match[2], match[0])
            return re.sub(r'["\\]', r"\\\g<0>", value) if piece[0][0] == '"' else value

        return re.sub(_PLACEHOLDER, fill, piece[0])

    return _PIECES.sub(fill_piece, text)


def _read_substitutions(text: str) -> dict[str, str]:
    values = {}
    for escaped in filter(str.strip, re.findall(r"(?:\\.|[^,\\])+", text, re.DOTALL)):
        name, colon, value = re.sub(r"\\(.)", r"\1", escaped).partition(":")
        if not colon or not value.strip().isprintable():
            raise ConfigError(
                f"{quoted(escaped)} is not NAME:VALUE on one line. Write a value's comma as \\,"
            )
        values[name.strip()] = value.strip()
    return values
