"""Lets commands share flags: a parameter whose type is a dataclass of flags stands for them all."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

Command = Callable[..., None]


def with_flags(
    name: str, group: type, without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Replaces a command's parameter `name` by the fields of `group`, but for those `without`."""
    flags = [x for x in inspect.signature(group).parameters.values() if x.name not in without]

    def decorate(command: Command) -> Command:
        own = [x for x in inspect.signature(command).parameters.values() if x.name != name]

        @functools.wraps(command)
        def run(**values: Any) -> None:
            given = {flag.name: values.pop(flag.name) for flag in flags}
            command(**values, **{name: group(**given)})

        return with_parameters(run, own + flags)

    return decorate


def with_parameters(command: Command, parameters: list[inspect.Parameter]) -> Command:
    """Shows Typer these in place of the command's own."""
    keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in keywords}
    return command
