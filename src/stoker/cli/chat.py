"""`stoker chat`: a conversation in the terminal."""

import contextlib
import logging
import re
import sys

from stoker.cli.answer import (
    MaxTokensFlag,
    SamplingFlags,
    SystemFlag,
    print_answer,
    with_sampling_flags,
)
from stoker.cli.options import ChatTemplateFlag, TokenizerFlag, open_llm, with_engine_flags
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError, RequestError

logger = logging.getLogger(__name__)

_FENCE = '"""'
_HELP = (
    f"/clear starts afresh, {_FENCE} opens and closes several lines, Ctrl-C stops an answer, "
    "and /exit or Ctrl-D leaves."
)


@with_sampling_flags
@with_engine_flags
def chat(
    config: EngineConfig,
    system: SystemFlag = None,
    max_tokens: MaxTokensFlag = 1024,
    *,
    sampling: SamplingFlags,
    tokenizer: TokenizerFlag = None,
    chat_template: ChatTemplateFlag = None,
) -> None:
    """Talk with a model. /clear starts afresh, Ctrl-C stops an answer, /exit or Ctrl-D leaves."""
    params = sampling.params(max_tokens)
    opening = [] if system is None else [{"role": "system", "content": system}]
    with open_llm(config, tokenizer=tokenizer, chat_template=chat_template) as llm:
        if not llm.has_chat_template:
            raise ConfigError(
                "This model has no chat template. Give one with --chat-template FILE, "
                "or continue text with `stoker generate`."
            )
        if sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 (importing it gives input() editing and history)
            logger.info(_HELP)
        messages = list(opening)
        while (line := _next_turn()) not in (None, "/exit", "/quit", "/bye"):
            if line == "/clear":
                messages = list(opening)
            elif line in ("/help", "/?"):
                logger.info(_HELP)
            elif re.fullmatch(r"/\w+", line):
                logger.error("There is no command %s. %s", line, _HELP)
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    result = llm.chat_async(asked, params, streaming=True)
                except RequestError as error:
                    logger.error("%s (/clear starts a new conversation.)", error)
                    continue
                with contextlib.suppress(KeyboardInterrupt):
                    print_answer(result)
                messages = [*asked, {"role": "assistant", "content": result.outputs[0].text}]


def _next_turn() -> str | None:
    """A Ctrl-C that comes just after an answer has ended must not lose the conversation."""
    try:
        return _read_turn()
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        print()
        return "/help"


def _read_turn() -> str | None:
    """A line, or all those between two fences. None at the end of the input."""
    line = _read_line("> ")
    if line is None or not line.lstrip().startswith(_FENCE):
        return line and line.strip()
    lines = [line.lstrip().removeprefix(_FENCE)]
    while not lines[-1].rstrip().endswith(_FENCE) and (line := _read_line(". ")) is not None:
        lines.append(line)
    return "\n".join(lines).rstrip().removesuffix(_FENCE).strip("\n")


def _read_line(prompt: str) -> str | None:
    try:
        return input(prompt if sys.stdin.isatty() else "").removeprefix("\ufeff").rstrip("\r")
    except EOFError:
        return None
    except UnicodeDecodeError:
        raise RequestError("The input is not UTF-8 text. Save it as UTF-8.") from None
