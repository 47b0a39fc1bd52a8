"""What `generate`, `chat` and `batch` share: their sampling flags, and printing an answer."""

import logging
import re
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from stoker.cli.flag_groups import with_flags
from stoker.core.sampling import SamplingParams

if TYPE_CHECKING:
    from stoker.api.outputs import RequestOutput

logger = logging.getLogger(__name__)

SystemFlag = Annotated[str | None, typer.Option(help="A system message.")]
MaxTokensFlag = Annotated[int, typer.Option(help="Most tokens in an answer.")]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True, kw_only=True)
class SamplingFlags:
    temperature: Annotated[float | None, typer.Option(help="Sample at this temperature.")] = None
    top_p: Annotated[float | None, typer.Option(help="Sample from this much probability.")] = None
    top_k: Annotated[int | None, typer.Option(help="Sample from this many tokens.")] = None
    seed: Annotated[int | None, typer.Option(help="Make sampling repeatable.")] = None

    def params(self, max_tokens: int | None) -> SamplingParams:
        return SamplingParams(max_tokens=max_tokens, **vars(self))


with_sampling_flags = with_flags("sampling", SamplingFlags)


def print_answer(result: "RequestOutput") -> str:
    """Prints a streaming result and returns its text. Leaving early cancels the request."""
    answer = result.outputs[0]
    to_terminal = sys.stdout.isatty()
    encoding = sys.stdout.encoding or "utf-8"
    try:
        for _ in result:
            text = answer.text_diff
            if to_terminal:  # A model's output must not drive the terminal.
                text = _CONTROL_CHARACTERS.sub("", text)
            print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
    finally:
        result.abort()
        print(flush=True)
    if answer.finish_reason == "length":
        logger.info(
            "Stopped after %d tokens, at --max-tokens or the end of the context.",
            len(answer.token_ids),
        )
    return answer.text
