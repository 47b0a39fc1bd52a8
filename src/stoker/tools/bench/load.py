"""Putting one level of load on a server, from as many processes as it takes, and summing it up."""

import contextlib
import math
import os
import subprocess
import sys
import time
from collections import Counter

import msgspec
import numpy as np
from msgspec import Struct

from stoker.core.errors import ConfigError
from stoker.tools.bench import client
from stoker.tools.bench.endpoint import Endpoint, ServerError
from stoker.tools.bench.percentiles import Percentiles, percentiles_ms
from stoker.tools.bench.traces import Job, JobResult, Trace
from stoker.tools.bench.workload import BenchRequest

_USERS_PER_PROCESS = 64
_TOKENS_PER_S_PER_PROCESS = 8000


class Objectives(Struct, frozen=True, kw_only=True):
    """A request counts toward goodput when it meets both."""

    first_token_ms: float = 1000.0
    per_token_ms: float = 50.0


class LoadResult(Struct, frozen=True, kw_only=True):
    """One level of load. Latencies and token counts cover the requests that succeeded."""

    concurrency: int | None
    rate: float | None  # Requests offered each second.
    num_requests: int
    errors: dict[str, int]  # How many requests failed with each message.
    duration_s: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int | None
    requests_per_s: float
    output_tokens_per_s: float
    goodput_requests_per_s: float
    goodput_tokens_per_s: float
    first_token_ms: Percentiles | None
    between_tokens_ms: Percentiles | None  # Every gap between two chunks of output.
    per_token_ms: Percentiles | None  # Each request's mean, after its first token.
    request_ms: Percentiles | None
    num_client_processes: int
    client_cpu_share: float  # Of the busiest one.
    asked_tokens: int = 0  # The output that the requests allowed.

    @property
    def label(self) -> str:
        if self.concurrency is None:
            return f"{self.rate:g} req/s"
        return f"{self.concurrency} user{'s' if self.concurrency > 1 else ''}"


class Sweep(Struct, frozen=True, kw_only=True):
    """Levels of load on one server."""

    url: str
    model: str | None
    workload: str
    temperature: float
    top_p: float | None
    objectives: Objectives
    levels: list[LoadResult]


def run_load(
    endpoint: Endpoint,
    requests: list[BenchRequest],
    *,
    concurrency: int | None = None,
    rate: float | None = None,
    objectives: Objectives | None = None,
    num_processes: int | None = None,
    seed: int | None = None,
) -> LoadResult:
    """Send `requests` from `concurrency` users, or as Poisson arrivals at `rate` a second."""
    bodies = endpoint.with_model().bodies(requests)

    def job(share: list[bytes], num_users: int, send_at_s: list[float]) -> Job:
        return Job(
            url=endpoint.request_url,
            headers=endpoint.headers,
            timeout_s=endpoint.timeout_s,
            bodies=share,
            num_users=num_users,
            send_at_s=send_at_s,
        )

    if concurrency is not None and rate is None:
        users = min(concurrency, len(bodies))
        count = min(num_processes or _count_processes(users / _USERS_PER_PROCESS), users)
        # Requests are dealt to users and users to processes, so that all end together.
        jobs = [
            job(
                [body for index, body in enumerate(bodies) if index % users % count == process],
                len(range(process, users, count)),
                [],
            )
            for process in range(count)
        ]
    elif rate is not None and concurrency is None:
        tokens_per_s = rate * sum(request.output_len for request in requests) / len(requests)
        count = num_processes or _count_processes(tokens_per_s / _TOKENS_PER_S_PER_PROCESS)
        count = min(count, len(bodies))
        send_at_s = poisson_arrivals(len(bodies), rate, seed)
        jobs = [
            job(bodies[process::count], 0, send_at_s[process::count]) for process in range(count)
        ]
    else:
        raise ConfigError("Give a concurrency or a rate, and not both.")
    result = summarize(_run_jobs(jobs), concurrency, rate, objectives or Objectives())
    return msgspec.structs.replace(result, asked_tokens=sum(each.output_len for each in requests))


def poisson_arrivals(count: int, rate: float, seed: int | None = None) -> list[float]:
    gaps_s = np.random.default_rng(seed).exponential(1 / rate, count - 1)
    return [0.0, *np.cumsum(gaps_s).tolist()]


def _count_processes(needed: float) -> int:
    """The server may share this host, so most cores are left to it."""
    return max(1, min(math.ceil(needed), (os.cpu_count() or 1) // 4))


def _run_jobs(jobs: list[Job]) -> list[JobResult]:
    command = [sys.executable, "-m", client.__name__]
    with contextlib.ExitStack() as stack:
        pipes = []
        for _ in jobs:
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(child)
            stack.callback(child.kill)
            assert child.stdin and child.stdout
            pipes.append((child.stdin, child.stdout))
        try:
            for job, (to_child, _) in zip(jobs, pipes, strict=True):
                client.write_message(to_child, job)
            for _, from_child in pipes:
                from_child.read(len(client.READY))
            start = time.monotonic()
            for to_child, _ in pipes:
                client.write_message(to_child, start)
            return [msgspec.msgpack.decode(pipe.read(), type=JobResult) for _, pipe in pipes]
        except (BrokenPipeError, msgspec.DecodeError):
            raise ServerError("A process of the load generator ended without a result.") from None


def summarize(
    results: list[JobResult], concurrency: int | None, rate: float | None, objectives: Objectives
) -> LoadResult:
    traces = [trace for result in results for trace in result.traces]
    errors = Counter(trace.error for trace in traces if trace.error is not None)
    served = [trace for trace in traces if trace.error is None]
    if not served:
        raise ServerError(f"Every request failed. {errors.most_common(1)[0][0]}")
    good = [
        trace
        for trace in served
        if (trace.first_token - trace.sent) * 1e3 <= objectives.first_token_ms
        and _per_token_s(trace) * 1e3 <= objectives.per_token_ms
    ]
    duration_s = max(trace.finished for trace in traces) - min(trace.sent for trace in traces)
    output_tokens = sum(trace.output_tokens for trace in served)
    cached = [trace.cached_tokens for trace in served if trace.cached_tokens is not None]
    gaps_s = np.frombuffer(b"".join(trace.gaps_s for trace in served), np.float32)
    return LoadResult(
        concurrency=concurrency,
        rate=rate,
        num_requests=len(traces),
        errors=dict(errors.most_common()),
        duration_s=duration_s,
        input_tokens=sum(trace.input_tokens for trace in served),
        output_tokens=output_tokens,
        cached_tokens=sum(cached) if cached else None,
        requests_per_s=len(served) / duration_s,
        output_tokens_per_s=output_tokens / duration_s,
        goodput_requests_per_s=len(good) / duration_s,
        goodput_tokens_per_s=sum(trace.output_tokens for trace in good) / duration_s,
        first_token_ms=percentiles_ms([trace.first_token - trace.sent for trace in served]),
        between_tokens_ms=percentiles_ms(gaps_s),
        per_token_ms=percentiles_ms([_per_token_s(t) for t in served if t.output_tokens > 1]),
        request_ms=percentiles_ms([trace.finished - trace.sent for trace in served]),
        num_client_processes=len(results),
        client_cpu_share=max(result.cpu_share for result in results),
    )


def _per_token_s(trace: Trace) -> float:
    num_gaps = trace.output_tokens / trace.num_choices - 1
    return (trace.last_token - trace.first_token) / max(num_gaps, 1)
