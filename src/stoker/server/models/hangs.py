"""Kills engines whose loop has stopped making progress, so that they are started again."""

import asyncio
from collections import Counter

from stoker.server.models.directory import Directory
from stoker.server.models.engines import EnginePool

_SWEEP_SECONDS = 1.0
_NUM_SWEEPS = 3  # In a row, since it may be this process that has not been listening.


async def kill_hung_engines(directory: Directory, pool: EnginePool, limit_seconds: float) -> None:
    """Runs for ever."""
    strikes = Counter[int]()
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        strikes = Counter({each: strikes[each] + 1 for each in directory.silent_engine_ids()})
        for engine in pool.engines:
            if strikes[engine.id] == _NUM_SWEEPS:
                engine.kill(f"made no progress for {limit_seconds:g} seconds, and was killed")
