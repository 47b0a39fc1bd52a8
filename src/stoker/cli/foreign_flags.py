"""TensorRT-LLM's flags that choose nothing here. Each is reported, or refused by name.

Its guides give many of them both with and without a value, which Typer cannot parse. So a command
lets unknown arguments through and hands them to `judge`.
"""

import argparse
import difflib
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import typer

from stoker.core.errors import ConfigError

logger = logging.getLogger(__name__)

OFF = ("disable", "disabled", "false", "none", "0")
ON = ("enable", "enabled", "true", "1")
SWITCH = (*ON, *OFF)


@dataclass(frozen=True)
class Flags:
    """Flags that have the same fate, for the same reason."""

    names: str  # With spaces between.
    reason: str
    values: tuple[str, ...] | None = None  # Those that make sense. None allows any.
    # With this, any other value asks for something that Stoker lacks, and is refused.
    harmless: tuple[str, ...] | None = None


WHOLE_CONTEXT = Flags("cp_size", "Stoker has no context parallelism", harmless=("1", "-1"))


def beside(table: Iterable[Flags]) -> dict[str, Any]:
    """Typer's settings for a command that takes these flags beside its own."""
    lines = [f"{', '.join(f'--{n}' for n in row.names.split())}: {row.reason}." for row in table]
    return {
        "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
        "epilog": "\n\n".join(["These flags of TensorRT-LLM's are known too.", *lines]),
    }


def judge(context: typer.Context, table: Iterable[Flags]) -> dict[str, str]:
    """Reports the flags that the command did not take itself, and returns their values."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    known = [name for row in table for name in row.names.split()]
    for name in known:
        parser.add_argument(f"--{name}", nargs="*", default=argparse.SUPPRESS)
    given, unknown = parser.parse_known_args(list(map(_with_underscores, context.args)))
    if unknown:
        word = unknown[0].partition("=")[0]
        if not word.startswith("-"):
            context.fail(f"{word} follows no flag. MODEL goes first, or after --model-dir.")
        own = [name for parameter in context.command.params for name in parameter.opts]
        names = [f"--{name}" for name in known] + list(map(_with_underscores, own))
        guess = "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(word, names, 1))
        context.fail(f"No such option: {word}.{guess}")
    values = {name: " ".join(words).lower() or "enable" for name, words in vars(given).items()}
    judge_values(values, table)
    return values


def judge_values(values: Mapping[str, str], table: Iterable[Flags]) -> None:
    notes = []
    for row in table:
        names = [name for name in row.names.split() if name in values]
        for name in names:
            if row.harmless is not None and values[name] not in row.harmless:
                raise ConfigError(f"--{name} cannot be honoured: {row.reason}. Leave it out.")
            if row.values is not None and values[name] not in row.values:
                choices = ", ".join(row.values)
                raise ConfigError(f"--{name} must be one of {choices}, not {values[name]!r}.")
        if names and row.harmless is None:
            notes.append(f"{', '.join(f'--{name}' for name in names)}: {row.reason}.")
    for note in notes:
        logger.info("No difference from %s", note)


def _with_underscores(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if name[:2] == "--" else argument
