"""Measures `stoker route`: how much of the prompts it finds cached, and how much time it adds.

    python benchmarks/routing.py MODEL [flags of stoker serve]

Users hold conversations with four replicas, once by each policy, and each turn repeats the ones
before it. Then single tokens are asked for in turn from one replica and through a router over it.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import aiohttp

WORKER_FLAGS = ("--allow-routing", "--served-model-name", "m")
SYSTEM_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 128, 128, 32


def launch(stack: ExitStack, *arguments: str) -> Callable[[], str]:
    """Returns a function that waits for the server, and gives its URL."""
    log = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    command = [sys.executable, "-m", "stoker", *arguments, "--port", "0"]
    server = stack.enter_context(subprocess.Popen(command, stderr=log))
    stack.callback(server.terminate)

    def url() -> str:
        read_log = Path(log.name).read_text
        while not (ready := re.search(r"Ready: .* at (http://\S+)/v1", read_log())):
            if server.poll() is not None:
                sys.exit(read_log())
            time.sleep(0.1)
        return ready[1]

    return url


async def complete(session: aiohttp.ClientSession, url: str, **body: Any) -> Any:
    async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as reply:
        return await reply.json()


async def cached_share(url: str, salt: str, options: Any) -> float:
    """The salt keeps one run's pages from another's."""
    draw = random.Random(0)
    system, usages = draw.choices(range(1, 200), k=SYSTEM_TOKENS), []
    at_once = asyncio.Semaphore(options.concurrency)
    fields = {"max_tokens": ANSWER_TOKENS, "ignore_eos": True, "return_token_ids": True}

    async def converse(draw: random.Random) -> None:
        prompt = list(system)
        async with at_once:
            for _ in range(options.turns):
                await asyncio.sleep(draw.uniform(0, 0.5))
                prompt += draw.choices(range(1, 200), k=QUESTION_TOKENS)
                reply = await complete(session, url, prompt=prompt, cache_salt=salt, **fields)
                prompt += reply["choices"][0]["token_ids"]
                usages.append(reply["usage"])

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(converse(random.Random(1 + user)) for user in range(options.users)))
    num_cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return num_cached / sum(usage["prompt_tokens"] for usage in usages)


async def median_ms(urls: list[str], count: int) -> list[float]:
    times: list[list[float]] = [[] for _ in urls]
    async with aiohttp.ClientSession() as session:
        for _ in range(count):
            for url, taken in zip(urls, times, strict=True):
                began = time.perf_counter()
                await complete(session, url, prompt=[7] * 512, max_tokens=1, temperature=0)
                taken.append((time.perf_counter() - began) * 1e3)
    return list(map(statistics.median, times))


async def requests_by_worker(url: str) -> list[int]:
    async with aiohttp.ClientSession() as session, session.get(f"{url}/admin/workers") as reply:
        return [worker["total_requests"] for worker in (await reply.json())["workers"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--users", type=int, default=64)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--timed-requests", type=int, default=1000)
    options, flags = parser.parse_known_args()
    report: dict[str, Any] = {}
    with ExitStack() as servers:
        command = ("serve", options.model, *WORKER_FLAGS, *flags)
        waits = [launch(servers, *command) for _ in range(options.replicas)]
        workers = [wait() for wait in waits]
        for policy in ("round-robin", "cache"):
            with ExitStack() as router:
                named = (f"--worker={each}" for each in workers)
                url = launch(router, "route", *named, "--policy", policy)()
                share = asyncio.run(cached_share(url, policy, options))
                counts = asyncio.run(requests_by_worker(url))
                report[policy] = {"cached_share": round(share, 3), "requests_by_worker": counts}
        url = launch(servers, "route", "--worker", workers[0])()
        direct, routed = asyncio.run(median_ms([workers[0], url], options.timed_requests))
    ratio = report["cache"]["cached_share"] / report["round-robin"]["cached_share"]
    medians = {"direct": direct, "routed": routed, "added": routed - direct}
    report |= {"ratio": round(ratio, 2), "median_ms": {k: round(x, 2) for k, x in medians.items()}}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
