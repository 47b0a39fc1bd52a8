"""What all commands have in common: other programs' spellings, and the layout of `--help`."""

import logging
from typing import Any

from typer.core import TyperCommand

from stoker.cli.borrowed_flags import translate
from stoker.cli.guards import check_guard_flags
from stoker.cli.help_page import write_flags
from stoker.core.logs import set_log_format

logger = logging.getLogger(__name__)

_NOTES = "stoker.notes"


def note(context: Any, level: int, message: str) -> None:
    """Logs it once the flags have been read, since one of them sets the log's format."""
    context.meta.setdefault(_NOTES, []).append((level, message))


def own_flags(command: Any) -> dict[str, bool]:
    """Each spelling, with whether it takes a value."""
    return {
        name: not getattr(each, "is_flag", False)
        for each in command.params
        for name in (*each.opts, *each.secondary_opts)
    }


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        translation = translate(args, own_flags(self))
        for reason, flags in translation.idle.items():
            note(ctx, logging.INFO, f"No difference from {', '.join(flags)}: {reason}.")
        return super().parse_args(ctx, translation.arguments)

    def invoke(self, ctx: Any) -> Any:
        if "log_format" in ctx.params:
            set_log_format(ctx.params["log_format"])
        if "settings_file" in ctx.params:  # A server. To a client, an empty key is none.
            check_guard_flags(ctx.params)
        for level, message in ctx.meta.pop(_NOTES, ()):
            logger.log(level, "%s", message)
        return super().invoke(ctx)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        write_flags(self, ctx, formatter)
