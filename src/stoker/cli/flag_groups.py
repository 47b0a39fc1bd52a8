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
        parameters = []
        for own in inspect.signature(command).parameters.values():
            parameters += flags if own.name == name else [own.replace(kind=own.KEYWORD_ONLY)]

        @functools.wraps(command)
        def run(**values: Any) -> None:
            given = {flag.name: values.pop(flag.name) for flag in flags}
            command(**values, **{name: group(**given)})

        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate
