"""Parses YAML that people have written, and says which key they may have meant."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

import yaml

from stoker.core.checks import quoted
from stoker.core.errors import ConfigError

# Tabs as indentation, and the spaces that come with text from a web page.
_ODD_SPACES = re.compile(r"^[\t\u00a0 ]+|(?<=[:-])\u00a0+|\u00a0+$", re.MULTILINE)


class _TextLoader(yaml.BaseLoader):
    """Every value stays text, so that a key of 0123 or a name of `no` is what was written."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"{quoted(name)} is set twice", key.start_mark
                )
            seen.add(name)
        return super().construct_mapping(node, deep)


def with_plain_spaces(text: str) -> str:
    """Also blanks the fence of a block that was copied from Markdown."""
    text = re.sub(r"\A\s*```\w*$|^```\s*\Z", "", text, flags=re.MULTILINE)
    return _ODD_SPACES.sub(lambda run: run[0].replace("\t", "  ").replace("\u00a0", " "), text)


def parse_settings(text: str, source: object) -> dict[str, Any]:
    """Mappings, lists and strings. Errors never quote a value, which may be a secret."""
    try:
        values = yaml.load(with_plain_spaces(text), _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{source}, line {mark.line + 1}," if mark else source
        problem = getattr(error, "problem", None) or "it cannot be read"
        if "alias" in problem:
            problem = "a value that begins with * needs quotes"
        elif "\n\t" in text and "\n " in text:
            problem += ". It is indented with both tabs and spaces, so use only spaces"
        raise ConfigError(f"{where} is not valid YAML: {problem}.") from None
    if values and not isinstance(values, dict):
        raise ConfigError(f"{source} must hold keys and values, each as `key: value`.")
    return values or {}


def is_null(value: object) -> bool:
    return value in ("", "~", "null", "Null", "NULL")


def suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(name, list(known), 1))
