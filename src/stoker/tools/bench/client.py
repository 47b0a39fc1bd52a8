"""One process of the load generator: it sends its share of requests and times the streams.

Run as a module, it reads a `Job` from stdin, writes one byte when ready, reads the moment to start,
and writes a `JobResult`. Times are `time.monotonic()`, which the processes of a host share.
"""

import asyncio
import contextlib
import struct
import sys
import time
from array import array
from collections.abc import AsyncIterator, Callable
from typing import IO, Any

import aiohttp
import msgspec
from msgspec import Struct

from stoker.tools.bench.traces import Job, JobResult, Sender, StreamError, Trace, printable

READY = b"!"
_CONNECT_TIMEOUT_S = 30


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None

    @property
    def has_output(self) -> bool:
        return bool(self.content or self.reasoning_content or self.reasoning or self.tool_calls)


class _Choice(Struct):
    index: int | None = None
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class StreamTimer:
    """Reads the server-sent events of one response, in whatever pieces they arrive."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._partial_line = b""
        self._gaps_s = array("f")
        self._usage: _Usage | None = None
        self._has_ended = False
        self._last_times: dict[int, float] = {}  # By choice.

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._read_event(line[5:].strip(), now)

    def finish(self, now: float) -> None:
        self.feed(b"\n", now)
        if not self._has_ended:
            raise StreamError("The response ended early, or is not an event stream.")
        if self._usage is None:
            raise StreamError("The server ignores stream_options.include_usage: no token counts.")
        trace, details = self._trace, self._usage.prompt_tokens_details
        trace.last_token = trace.last_token or now
        trace.first_token = trace.first_token or trace.last_token  # No token had any text.
        trace.num_choices = len(self._last_times) or 1
        trace.input_tokens = self._usage.prompt_tokens
        trace.output_tokens = self._usage.completion_tokens
        trace.cached_tokens = (details and details.cached_tokens) or 0
        trace.gaps_s = self._gaps_s.tobytes()

    def _read_event(self, payload: bytes, now: float) -> None:
        if payload == b"[DONE]":
            self._has_ended = True
            return
        try:
            chunk = _decode_chunk(payload)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise StreamError(f"An event is not in OpenAI's format: {error}") from None
        if chunk.error:
            raise StreamError(error_message(payload))
        if chunk.usage is not None:
            self._usage = chunk.usage
        trace = self._trace
        for choice in chunk.choices or ():
            if choice.text or (choice.delta and choice.delta.has_output):
                if before := self._last_times.get(index := choice.index or 0):
                    self._gaps_s.append(now - before)
                trace.first_token = trace.first_token or now
                trace.last_token = self._last_times[index] = now
            if choice.finish_reason:
                self._has_ended = True
                trace.last_token = now  # The last tokens may have had no text.


def error_message(body: bytes) -> str:
    """The message in an error response, on one line and with no terminal control characters."""
    message = body.decode(errors="replace")
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, KeyError, TypeError):
        message = str(msgspec.json.decode(body)["error"]["message"])
    return printable(message)


@contextlib.asynccontextmanager
async def _open_http_sender(job: Job) -> AsyncIterator[Sender]:
    async def send(body: bytes, trace: Trace) -> None:
        timer = StreamTimer(trace)
        async with session.post(job.url, data=body, allow_redirects=False) as response:
            if response.status != 200:
                raise StreamError(f"HTTP {response.status}: {error_message(await response.read())}")
            while data := await response.content.readany():
                timer.feed(data, time.monotonic())
        timer.finish(time.monotonic())

    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=job.timeout_s)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=connector, headers=job.headers, timeout=timeout
    ) as session:
        yield send


def _transport_for(job: Job) -> Callable[[Job], contextlib.AbstractAsyncContextManager[Sender]]:
    if not job.url.startswith("grpc://"):
        return _open_http_sender
    from stoker.tools.bench.grpc_client import open_sender  # It needs an extra.

    return open_sender


async def run_job(job: Job, start: float) -> JobResult:
    traces: list[Trace] = []
    waiting = iter(job.bodies)

    async def measure(body: bytes, sent: float) -> None:
        trace = Trace(sent)
        try:
            await send(body, trace)
        except TimeoutError:
            trace.error = "The server stayed silent for longer than the timeout."
        except (StreamError, aiohttp.ClientError, OSError) as error:
            trace.error = str(error) or type(error).__name__
        trace.finished = time.monotonic()
        traces.append(trace)

    async def user() -> None:
        for body in waiting:
            await measure(body, time.monotonic())

    async def arrival(body: bytes, due: float) -> None:
        # Timed from when it was due, so that a late client cannot hide a queue.
        await measure(body, min(due, time.monotonic()))

    cpu_start = time.process_time()
    async with _transport_for(job)(job) as send, asyncio.TaskGroup() as tasks:
        for _ in range(job.num_users):
            tasks.create_task(user())
        for offset_s in job.send_at_s:
            await asyncio.sleep(start + offset_s - time.monotonic())
            tasks.create_task(arrival(next(waiting), start + offset_s))
    return JobResult(traces, (time.process_time() - cpu_start) / (time.monotonic() - start))


def write_message(pipe: IO[bytes], message: object) -> None:
    data = msgspec.msgpack.encode(message)
    pipe.write(struct.pack("<Q", len(data)) + data)
    pipe.flush()


def _read_message(pipe: IO[bytes]) -> bytes:
    if len(header := pipe.read(8)) < 8:
        sys.exit(1)  # The parent has gone.
    return pipe.read(*struct.unpack("<Q", header))


def _main() -> None:
    loop_factory = None
    if sys.platform != "win32":
        import resource

        import uvloop

        loop_factory = uvloop.new_event_loop
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(ValueError, OSError):  # Each stream is a socket.
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    job = msgspec.msgpack.decode(_read_message(sys.stdin.buffer), type=Job)
    _transport_for(job)  # Its imports must not be timed.
    sys.stdout.buffer.write(READY)
    sys.stdout.buffer.flush()
    start = msgspec.msgpack.decode(_read_message(sys.stdin.buffer), type=float)
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        if sys.platform != "win32":  # Stdin closes when the parent dies, and the load must stop.
            runner.get_loop().add_reader(sys.stdin.fileno(), sys.exit, 1)
        result = runner.run(run_job(job, start))
    # Under PYTHONUNBUFFERED, stdout's own `write` may stop at the pipe's capacity.
    with open(sys.stdout.fileno(), "wb", closefd=False) as to_parent:
        to_parent.write(msgspec.msgpack.encode(result))


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        _main()
