"""Overloads a real server while clients leave, stall and send rubbish, and its engine is killed.

    python benchmarks/soak.py MODEL --seconds 1800 [flags of stoker serve]

It keeps twice as many requests open as the server's batch and queue hold. It fails unless each ends
in the right answer or a clean error, memory is flat, and every page is free at the end.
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
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from fuzzing import damage, valid_requests

MAX_GROWTH = 0.1
CLEAN_ERRORS = re.compile(r"engine's process was killed|queue size")
SERVER_FLAGS = ("--served-model-name", "m", "--port", "0", "--max-restarts", "1000")


class Soak:
    def __init__(self, session: aiohttp.ClientSession, pid: int, options: Any) -> None:
        self.session, self.server, self.options = session, psutil.Process(pid), options
        self.counts: Counter[str] = Counter()
        self.problems: list[str] = []
        self.answers: list[tuple[dict[str, Any], list[int]]] = []
        self.memory: list[tuple[int, int]] = []  # Of the front ends, and of the engine.
        self.is_over = False

    async def run(self) -> None:
        options, draw = self.options, random.Random(self.options.seed)
        for _ in range(8):
            prompt = [draw.randrange(1, 30) for _ in range(draw.randrange(4, 100))]
            body = {"prompt": prompt, "max_tokens": draw.randrange(4, 32), "temperature": 0}
            body |= {"ignore_eos": True, "return_token_ids": True}
            async with self.session.post("/v1/completions", json=body) as reply:
                self.answers.append((body, (await reply.json())["choices"][0]["token_ids"]))
        seeds = [draw.random() for _ in range(4 * options.batch)]
        users = asyncio.gather(*(self.user(random.Random(seed)) for seed in seeds))
        began = time.monotonic()
        kills = [options.seconds * (n + 0.5) / options.kills for n in range(options.kills)]
        while (elapsed := time.monotonic() - began) < options.seconds or kills:
            await asyncio.sleep(0.5)
            if await self.is_ready():
                self.note_memory()
                if kills and elapsed >= kills[0]:
                    self.engines()[0].kill()
                    self.counts["engines killed"] += 1
                    del kills[0]
        self.is_over = True
        await users
        await self.check_rest()

    async def user(self, draw: random.Random) -> None:
        acts = (self.ask, self.stream, self.leave, self.stall, self.send_rubbish)
        while not self.is_over:
            (act,) = draw.choices(acts, (4, 4, 1, 0.2, 3))
            try:
                outcome = await act(draw)
            except Exception as error:
                self.problems.append(f"{act.__name__}: {error!r}")
                outcome = "failed"
            self.counts[outcome] += 1
            if outcome == "refused":
                await asyncio.sleep(draw.uniform(0.05, 0.3))

    async def ask(self, draw: random.Random) -> str:
        body, wanted = draw.choice(self.answers)
        async with self.session.post("/v1/completions", json=body) as reply:
            return self.judge(reply, [await reply.json()], wanted)

    async def stream(self, draw: random.Random) -> str:
        body, wanted = draw.choice(self.answers)
        async with self.session.post("/v1/completions", json=body | {"stream": True}) as reply:
            text = await reply.text()
        assert reply.status != 200 or text.endswith("data: [DONE]\n\n"), "The stream was cut off."
        events = re.findall(r"^(?:data: )?(\{.*)$", text, re.MULTILINE)
        return self.judge(reply, list(map(json.loads, events)), wanted)

    async def leave(self, draw: random.Random) -> str:
        body = draw.choice(self.answers)[0] | {"max_tokens": 1000, "stream": draw.random() < 0.5}
        try:
            async with asyncio.timeout(draw.uniform(0, 0.5)):
                async with self.session.post("/v1/completions", json=body) as reply:
                    await reply.read()
        except TimeoutError:
            return "left"
        return "refused" if reply.status == 429 else "ended before leaving"

    async def stall(self, draw: random.Random) -> str:
        body = draw.choice(self.answers)[0] | {"max_tokens": 200, "logprobs": 20, "stream": True}
        async with self.session.post("/v1/completions", json=body) as reply:
            if reply.status == 429:
                return "refused"
            await asyncio.sleep(draw.uniform(0.5, 3))
        return "stalled"

    async def send_rubbish(self, draw: random.Random) -> str:
        path, body = draw.choice(list(valid_requests("m", self.options.text).items()))
        try:
            async with asyncio.timeout(5):  # Damage may have removed its max_tokens.
                async with self.session.post(path, data=(data := damage(body, draw))) as reply:
                    text = (await reply.read()).decode(errors="replace")
        except TimeoutError:
            return "left"
        is_clean = reply.status in (501, 504) or CLEAN_ERRORS.search(text)
        assert reply.status < 500 or is_clean, (path, data[:300], text)
        return "malformed"

    def judge(self, reply: aiohttp.ClientResponse, events: list[Any], wanted: list[int]) -> str:
        if error := events[-1].get("error"):
            assert CLEAN_ERRORS.search(error["message"]), error
            assert reply.status != 429 or "Retry-After" in reply.headers
            return "refused" if reply.status == 429 else "clean error"
        tokens = [token for event in events for token in event["choices"][0]["token_ids"]]
        assert len(tokens) == len(wanted), "The answer has the wrong length."
        assert tokens == wanted or self.options.inexact, "The answer is wrong."
        return "right" if tokens == wanted else "rounded differently"

    def engines(self) -> list[psutil.Process]:
        return [x for x in self.server.children() if "stoker.engine.process" in x.cmdline()]

    def note_memory(self) -> None:
        engines, everyone = self.engines(), [self.server, *self.server.children()]
        sizes = [sum(x.memory_info().rss for x in group) for group in (everyone, engines)]
        self.memory.append((sizes[0] - sizes[1], sizes[1]))

    async def is_ready(self) -> bool:
        async with self.session.get("/health") as reply:
            return reply.status == 200

    async def check_rest(self) -> None:
        for _ in range(600):
            await asyncio.sleep(0.1)
            async with self.session.get("/metrics") as reply:
                busy = r'^(?:.*block_type="used".*|nv_trt_llm_inflight_request_count.*) (\S+)$'
                values = re.findall(busy, await reply.text(), re.MULTILINE)
            if values == ["0.0", "0.0"] and await self.is_ready():
                break
        else:
            self.problems.append(f"Pages and requests are still in use: {values}.")
        if await self.ask(random.Random(0)) != "right" and not self.options.inexact:
            self.problems.append("The server did not answer at the end.")

    def memory_mib(self) -> dict[str, list[int]]:
        """Medians over the second quarter of the run, and over the last."""
        size = max(len(self.memory) // 4, 1)
        parts = self.memory[size : 2 * size] or self.memory, self.memory[-size:]
        return {
            name: [round(statistics.median(x[index] for x in part) / 2**20) for part in parts]
            for index, name in enumerate(("front ends", "engine"))
        }


async def run_against(url: str, pid: int, options: Any) -> Soak:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=180)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        soak = Soak(session, pid, options)
        await soak.run()
    return soak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch", type=int, default=8, help="The batch's size, and the queue's.")
    parser.add_argument("--kills", type=int, default=6)
    parser.add_argument("--text", default="Hello", help="Text that the model can tokenize.")
    parser.add_argument("--inexact", action="store_true", help="In 16 bits, compare lengths only.")
    options, flags = parser.parse_known_args()
    flags += ["--max-batch-size", str(options.batch), "--max-queue-size", str(options.batch)]
    command = [sys.executable, "-m", "stoker", "serve", options.model, *SERVER_FLAGS, *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        read_log = Path(log.name).read_text
        try:
            while not (ready := re.search(r"Ready: .* at (http://\S+)/v1", read_log())):
                if server.poll() is not None:
                    sys.exit(read_log())
                time.sleep(0.1)
            soak = asyncio.run(run_against(ready[1], server.pid, options))
        finally:
            server.terminate()
        if server.wait() or "Traceback" in read_log():
            soak.problems.append(f"Status {server.returncode}. The log: {read_log()[-4000:]}")
    memory = soak.memory_mib()
    soak.problems += [f"{x} grew." for x, (a, b) in memory.items() if b > a * (1 + MAX_GROWTH)]
    report = {"outcomes": soak.counts, "memory_mib": memory, "problems": soak.problems[:20]}
    print(json.dumps(report, indent=2))
    sys.exit(bool(soak.problems))


if __name__ == "__main__":
    main()
