"""gpt-oss's answers: a run of messages, each with a header that names its channel and recipient.

<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...<|return|>
"""

import re
from collections.abc import Callable

from stoker.text.answers.parts import PartKind, PartWriter
from stoker.text.answers.scanner import Scanner, Waits

START, CHANNEL, MESSAGE, END = "<|start|>assistant", "<|channel|>", "<|message|>", "<|end|>"
LAST_ENDS = ("<|call|>", "<|return|>")  # The model stops at either.
MARKUP = (START, CHANNEL, "<|constrain|>", MESSAGE, END, *LAST_ENDS)

_ENDS = (END, START, *LAST_ENDS)
_RECIPIENT = re.compile(r"\bto=([\w.\-/:]+)")
_FUNCTIONS = "functions."


def read_messages(
    scanner: Scanner,
    writer: PartWriter,
    begun: PartKind | None,
    on_thinking: Callable[[bool], None],
) -> Waits[None]:
    """`begun` is the kind of a message whose header the prompt holds."""
    kind, last = begun, None
    while kind := kind or (yield from _read_header(scanner, writer)):
        if kind == "call":
            if (yield from scanner.peek_past_space()) in ("", "<"):
                writer.arguments("" if scanner.is_empty else "{}")
            yield from scanner.through(_ENDS, writer.arguments)
            writer.end_call()
        else:
            write = writer.thinking if kind == "thinking" else writer.text
            if kind == last:
                write("\n\n")
            elif last:
                writer.end_thinking()
            on_thinking(kind == "thinking")
            yield from scanner.through(_ENDS, write)
            on_thinking(False)
        kind, last = None, kind
    if last != "thinking":
        writer.end_text()


def _read_header(scanner: Scanner, writer: PartWriter) -> Waits[PartKind | None]:
    """None at the answer's end."""
    pieces: list[str] = []
    has_body = yield from scanner.through((MESSAGE,), pieces.append)
    header = "".join(pieces)
    if not has_body:
        if "<|" not in header and not _RECIPIENT.match(header.lstrip()):
            writer.text(header)  # It has not kept to the format.
        return None
    recipient = found[1] if (found := _RECIPIENT.search(header)) else None
    if recipient and writer.schemas and recipient.startswith(_FUNCTIONS):
        writer.call(recipient.removeprefix(_FUNCTIONS))
        return "call"
    # Nothing here runs the tools that it was trained with, such as its browser.
    is_private = recipient not in (None, "user") or f"{CHANNEL}analysis" in header
    return "thinking" if is_private else "text"
