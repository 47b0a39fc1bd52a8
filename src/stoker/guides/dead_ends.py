"""Finds grammars that nothing matches, by following every path for a short way."""

import numpy as np
from llguidance import LLMatcher

_MAX_PATHS = 64


def matches_nothing(start: LLMatcher, pieces: list[bytes]) -> bool:
    """False also where there are too many paths to tell. `pieces` are the tokens' bytes."""
    seen, paths = {b""}, [(b"", start.deep_copy())]
    while paths:
        text, matcher = paths.pop()
        if matcher.is_accepting():
            return False
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            if "NoExtension" not in matcher.get_error():
                return False
            continue
        allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little"))
        if len(allowed) > _MAX_PATHS:
            return False
        for token in allowed:
            if (longer := text + pieces[token]) not in seen:
                if len(seen) == _MAX_PATHS:
                    return False
                seen.add(longer)
                paths.append((longer, matcher.deep_copy()))
                paths[-1][1].consume_token(int(token))
    return True
