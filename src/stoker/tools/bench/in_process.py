"""Measuring an `LLM` in this process. One loaded engine can serve any number of workloads.

The method is trtllm-bench's: EOS is ignored, no text is made, and the rate is output tokens over
the whole time, from the first submission to the last result.
"""

import asyncio
import platform
import time
from collections.abc import Sequence
from importlib import metadata
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct

import stoker
from stoker.core.errors import ConfigError
from stoker.core.sampling import SamplingParams
from stoker.core.status import EngineInfo
from stoker.tools.bench.ceilings import Ceilings, ceilings_of
from stoker.tools.bench.limits import Limits, limits_for
from stoker.tools.bench.percentiles import Percentiles, percentiles_ms
from stoker.tools.bench.workload import BenchRequest, random_id_requests

if TYPE_CHECKING:
    from stoker.api.llm import LLM
    from stoker.api.outputs import RequestOutput

_WARMUP_OUTPUT_LEN = 8
_WARMUP_TEXT_LEN = 32


class Measurement(Struct, frozen=True, kw_only=True):
    """One workload's figures. Those between tokens are None when each request made one token."""

    num_requests: int
    concurrency: int | None  # None queues every request at once.
    temperature: float | None
    top_p: float | None
    input_tokens: int
    output_tokens: int
    duration_s: float
    output_tokens_per_s: float
    user_tokens_per_s: float | None  # From the time between one request's tokens.
    first_token_ms: Percentiles | None
    per_token_ms: Percentiles | None
    request_ms: Percentiles | None
    num_steps: int
    num_pauses: int
    cached_tokens: int
    limits: Limits | None


class Setup(Struct, frozen=True, kw_only=True):
    """What a reader needs in order to judge a measurement."""

    model: str
    random_weights: bool
    versions: dict[str, str]
    engine: EngineInfo
    ceilings: Ceilings | None


def describe_setup(llm: "LLM", model: str, random_weights: bool) -> Setup:
    return Setup(
        model=model,
        random_weights=random_weights,
        versions=versions(),
        engine=llm.info,
        ceilings=ceilings_of(llm.info),
    )


def versions(*other_packages: str) -> dict[str, str]:
    found = {"stoker": stoker.__version__, "python": platform.python_version()}
    for package in ("torch", "triton", *other_packages):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found


def measure(
    llm: "LLM",
    requests: Sequence[BenchRequest],
    *,
    concurrency: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    warmup: int = 2,
) -> Measurement:
    """Run `requests` on an otherwise idle engine, after `warmup` short ones that are not timed."""
    info = llm.info
    # A text's length shows only once it has run.
    known_lens = [1 if isinstance(r.prompt, str) else len(r.prompt) for r in requests]
    _check_context(requests, known_lens, info.capacity.max_seq_len)
    ceilings = ceilings_of(info)

    def run(batch: Sequence[BenchRequest]) -> list["RequestOutput"]:
        params_by_len = {
            output_len: SamplingParams(
                max_tokens=output_len,
                temperature=temperature,
                top_p=top_p,
                ignore_eos=True,
                detokenize=False,
            )
            for output_len in {request.output_len for request in batch}
        }
        prompts = [request.prompt for request in batch]
        params = [params_by_len[request.output_len] for request in batch]
        if concurrency is None:
            return llm.generate(prompts, params, use_tqdm=False)
        return asyncio.run(run_as_users(llm, prompts, params, concurrency))

    if warmup:
        run(_warmup_requests(requests[0], warmup, info))
    before, start = llm.stats(), time.perf_counter()
    results = run(requests)
    duration_s, after = time.perf_counter() - start, llm.stats()

    inputs = np.array([len(result.prompt_token_ids) for result in results])
    _check_context(requests, inputs.tolist(), info.capacity.max_seq_len)
    outputs = np.array([len(result.outputs[0].token_ids) for result in results])
    metrics = [result.metrics for result in results]
    arrival, first, finish = np.array(
        [(m.arrival_time, m.first_token_time, m.finish_time) for m in metrics]
    ).T
    decoding_s, decodes = (finish - first)[outputs > 1], (outputs - 1)[outputs > 1]
    return Measurement(
        num_requests=len(results),
        concurrency=concurrency,
        temperature=temperature,
        top_p=top_p,
        input_tokens=int(inputs.sum()),
        output_tokens=int(outputs.sum()),
        duration_s=duration_s,
        output_tokens_per_s=float(outputs.sum() / duration_s),
        user_tokens_per_s=float(decodes.sum() / decoding_s.sum()) if decoding_s.any() else None,
        first_token_ms=percentiles_ms(first - arrival),
        per_token_ms=percentiles_ms(decoding_s / decodes),
        request_ms=percentiles_ms(finish - arrival),
        num_steps=after.total_steps - before.total_steps,
        num_pauses=after.total_pauses - before.total_pauses,
        cached_tokens=sum(result.cached_tokens for result in results),
        limits=limits_for(info, ceilings, inputs, outputs, concurrency) if ceilings else None,
    )


async def run_as_users(
    llm: "LLM", prompts: list[str | list[int]], params: list[SamplingParams], num_users: int
) -> list["RequestOutput"]:
    """Each user sends its next request as soon as its last one has finished."""
    waiting = zip(prompts, params, strict=True)
    results = []

    async def user() -> None:
        for prompt, sampling in waiting:
            result = llm.generate_async(prompt, sampling)
            results.append(result)
            await result.aresult()

    await asyncio.gather(*(user() for _ in range(min(num_users, len(prompts)))))
    return results


def _check_context(
    requests: Sequence[BenchRequest], input_lens: list[int], max_seq_len: int
) -> None:
    """An output cut short by the context would pass for the workload that was asked for."""
    for number, (request, input_len) in enumerate(zip(requests, input_lens, strict=True), start=1):
        if input_len + request.output_len > max_seq_len:
            raise ConfigError(
                f"Request {number} needs {input_len + request.output_len} tokens for its prompt "
                f"and output, but the context holds {max_seq_len}. Use shorter lengths."
            )


def _warmup_requests(like: BenchRequest, count: int, info: EngineInfo) -> list[BenchRequest]:
    """Fresh prompts, since the measured ones would stay in the prefix cache."""
    output_len = min(like.output_len, _WARMUP_OUTPUT_LEN)
    input_len = _WARMUP_TEXT_LEN if isinstance(like.prompt, str) else len(like.prompt)
    input_len = min(input_len, info.capacity.max_seq_len - output_len)
    return random_id_requests(count, input_len, output_len, info.vocab_size)
