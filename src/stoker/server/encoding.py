"""Keeps the tokenizing of long requests off the event loop, so that other streams go on."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from stoker.text.tokenizer import LONG_TEXT_LENGTH

_T = TypeVar("_T")

_encoders = ThreadPoolExecutor(max_workers=4, thread_name_prefix="stoker-encode")


async def compute(work: Callable[[], _T], size_bytes: int, *, is_slow: bool = False) -> _T:
    if size_bytes < LONG_TEXT_LENGTH and not is_slow:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_encoders, work)
