"""`stoker generate`: stream one answer to standard output."""

import logging
import sys
from typing import Annotated

import typer

from stoker.cli.answer import (
    MaxTokensFlag,
    SamplingFlags,
    SystemFlag,
    print_answer,
    with_sampling_flags,
)
from stoker.cli.options import ChatTemplateFlag, TokenizerFlag, open_llm, with_engine_flags
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError

logger = logging.getLogger(__name__)


@with_sampling_flags
@with_engine_flags
def generate(
    config: EngineConfig,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to ask; - reads stdin.")],
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, without the chat template.")
    ] = False,
    system: SystemFlag = None,
    max_tokens: MaxTokensFlag = 256,
    *,
    sampling: SamplingFlags,
    tokenizer: TokenizerFlag = None,
    chat_template: ChatTemplateFlag = None,
) -> None:
    """Stream a model's answer to one prompt. It is greedy unless a sampling flag is set."""
    params = sampling.params(max_tokens)
    if raw and (system is not None or chat_template is not None):
        raise ConfigError("--raw uses no chat template: leave out --system and --chat-template.")
    if prompt == "-":
        prompt = _read_input()
    with open_llm(config, tokenizer=tokenizer, chat_template=chat_template) as llm:
        if not raw and system is None and not llm.has_chat_template:
            logger.info("This model has no chat template, so it continues the prompt as text.")
            raw = True
        if raw:
            print_answer(llm.generate_async(prompt, params, streaming=True))
        else:
            messages = [] if system is None else [{"role": "system", "content": system}]
            messages.append({"role": "user", "content": prompt})
            print_answer(llm.chat_async(messages, params, streaming=True))


def _read_input() -> str:
    """Without the line's end that `echo` and editors add."""
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError("The input is not UTF-8 text. Save it as UTF-8.") from None
    if not text.strip():
        raise ConfigError("PROMPT is -, but the input is empty.")
    return text.replace("\r\n", "\n").removesuffix("\n")
