"""Finds what is wrong with a grammar, without letting it harm this process.

llguidance follows references by recursion, so a long chain of them overflows the stack, and some
large grammars take minutes. Those that could do either are tried in a child process.
"""

import resource
import subprocess
import sys
import threading
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits

_MAX_SECONDS = 20
_NESTING_MARKS = ":(["  # Each level of a grammar or a schema has one.
_HARMLESS_DEPTH, _HARMLESS_LENGTH = 256, 2**14
_LEAST_STACK_BYTES = 2**21  # What a thread gets where the limit is "unlimited".


@lru_cache(64)
def problem_with(source: str) -> str:
    """Empty if it compiles."""
    most_levels = sum(map(source.count, _NESTING_MARKS))
    if len(source) <= _HARMLESS_LENGTH and most_levels <= _HARMLESS_DEPTH:
        return _validate(source)
    command = [sys.executable, "-P", __file__]
    try:
        child = subprocess.run(
            command, input=source.encode(), capture_output=True, timeout=_MAX_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"It takes more than {_MAX_SECONDS} seconds to compile. Make it smaller."
    if child.returncode > 0:
        return f"The compiler failed: {child.stderr.decode(errors='replace')[-200:]}"
    if child.returncode < 0:  # A signal.
        return "Its rules or definitions refer to each other too deeply. Make it smaller."
    return child.stdout.decode()


def _validate(source: str) -> str:
    return LLMatcher.validate_grammar(source, limits=LLParserLimits(verbose_errors=False))


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # With half of what the engine's threads have, so that whatever passes here is safe there.
    stack_bytes, _ = resource.getrlimit(resource.RLIMIT_STACK)
    threading.stack_size(max(stack_bytes, _LEAST_STACK_BYTES) // 2**17 * 2**16)
    source, problems = sys.stdin.buffer.read().decode(), []
    thread = threading.Thread(target=lambda: problems.append(_validate(source)))
    thread.start()
    thread.join()
    sys.stdout.buffer.write(problems[0].encode())


if __name__ == "__main__":
    _main()
