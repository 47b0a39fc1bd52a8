"""`stoker bench`: measure an engine in this process, or a server over HTTP or gRPC."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
import typer

from stoker.cli.command import Command
from stoker.cli.options import TokenizerFlag, open_llm, with_engine_flags
from stoker.core.config import EngineConfig
from stoker.core.errors import ConfigError
from stoker.core.sampling import SamplingParams

if TYPE_CHECKING:
    from stoker.tools.bench.workload import BenchRequest

app = typer.Typer(no_args_is_help=True, help="Measure throughput and latency.")

_DEFAULT_LEN = 128
_Level = TypeVar("_Level", int, float)

InputLenFlag = Annotated[
    int | None, typer.Option(min=1, help="Tokens in each prompt.", show_default=str(_DEFAULT_LEN))
]
OutputLenFlag = Annotated[
    int | None, typer.Option(min=1, help="Tokens in each output.", show_default=str(_DEFAULT_LEN))
]
DatasetFlag = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Requests in trtllm-bench's JSON Lines, not random ones."),
]
NumRequestsFlag = Annotated[
    int | None, typer.Option(min=1, help="Requests to time.", show_default="by the load")
]
TemperatureFlag = Annotated[float | None, typer.Option(help="Sample.", show_default="greedy")]
TopPFlag = Annotated[float | None, typer.Option(help="Sample from this much probability.")]
WarmupFlag = Annotated[int, typer.Option(min=0, help="Short requests to run first, untimed.")]
ReportJsonFlag = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the results here.")
]


def _add_in_process_command(name: str, summary: str, default_concurrency: int | None) -> None:
    @app.command(name, cls=Command, help=summary)
    @with_engine_flags
    def command(
        config: EngineConfig,
        input_len: InputLenFlag = None,
        output_len: OutputLenFlag = None,
        dataset: DatasetFlag = None,
        num_requests: NumRequestsFlag = None,
        concurrency: Annotated[
            int | None, typer.Option(min=1, help="Most requests in flight at once.")
        ] = default_concurrency,
        temperature: TemperatureFlag = None,
        top_p: TopPFlag = None,
        warmup: WarmupFlag = 2,
        tokenizer: TokenizerFlag = None,
        report_json: ReportJsonFlag = None,
    ) -> None:
        from stoker.tools.bench import report
        from stoker.tools.bench.in_process import describe_setup, measure
        from stoker.tools.bench.workload import random_id_requests

        # Everything that can be refused is refused before the model loads.
        SamplingParams(temperature=temperature, top_p=top_p)
        report.check_writable(report_json)
        requests = _read_dataset(dataset, num_requests, input_len, output_len)
        has_text = any(isinstance(request.prompt, str) for request in requests)
        skip_tokenizer = not has_text and tokenizer is None
        with open_llm(config, tokenizer=tokenizer, skip_tokenizer_init=skip_tokenizer) as llm:
            lengths = (input_len or _DEFAULT_LEN, output_len or _DEFAULT_LEN)
            unlimited_count = _queued_count(llm.info.device, sum(lengths))
            requests = requests or random_id_requests(
                num_requests or (_default_count(concurrency) if concurrency else unlimited_count),
                *lengths,
                llm.info.vocab_size,
            )
            setup = describe_setup(llm, config.model, config.load_format == "dummy")
            print(report.format_setup(setup), flush=True)
            result = measure(
                llm,
                requests,
                concurrency=concurrency,
                temperature=temperature,
                top_p=top_p,
                warmup=warmup,
            )
        print((report.format_latency if name == "latency" else report.format_throughput)(result))
        if report_json:
            source = dataset and str(dataset)
            report.write_json(report_json, {"setup": setup, "dataset": source, "result": result})


_add_in_process_command(
    "throughput", "Queue every request at once, and count tokens a second.", None
)
_add_in_process_command("latency", "Send one request at a time, and time its tokens.", 1)


@app.command(cls=Command)
def serve(
    url: Annotated[
        str,
        typer.Argument(metavar="[URL]", help="An OpenAI-compatible server, or grpc://host:port."),
    ] = "http://127.0.0.1:8000",
    model: Annotated[
        str | None,
        typer.Option(help="The model to ask for.", show_default="the server's first, or ensemble"),
    ] = None,
    concurrency: Annotated[
        str | None,
        typer.Option(metavar="N[,N...]", help="Users; a list is a sweep.", show_default="1"),
    ] = None,
    rate: Annotated[
        str | None,
        typer.Option(metavar="R[,R...]", help="Poisson arrivals a second, in place of users."),
    ] = None,
    input_len: InputLenFlag = None,
    output_len: OutputLenFlag = None,
    dataset: DatasetFlag = None,
    num_requests: NumRequestsFlag = None,
    shared_prefix_len: Annotated[
        int, typer.Option(min=0, help="Tokens at the start of a prompt that others share.")
    ] = 0,
    num_prefixes: Annotated[int, typer.Option(min=1, help="Distinct shared prefixes.")] = 1,
    chat: Annotated[bool, typer.Option("--chat", help="Use /v1/chat/completions.")] = False,
    temperature: TemperatureFlag = None,
    top_p: TopPFlag = None,
    ignore_eos: Annotated[
        bool, typer.Option(help="Ask for whole outputs; some servers refuse the field.")
    ] = True,
    extra_body: Annotated[
        str, typer.Option(metavar="JSON", help="More fields for every request.")
    ] = "{}",
    goodput_first_token_ms: Annotated[
        float, typer.Option(min=0, help="Goodput's bound on the first token.")
    ] = 1000,
    goodput_per_token_ms: Annotated[
        float, typer.Option(min=0, help="Goodput's bound on a request's mean time per token.")
    ] = 50,
    warmup: WarmupFlag = 2,
    seed: Annotated[int | None, typer.Option(min=0, help="Repeat prompts and arrivals.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="STOKER_API_KEY", help="Sent as a bearer token.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0.1, max=86400, help="Seconds of silence that fail a request.")
    ] = 600,
    processes: Annotated[
        int | None,
        typer.Option(min=1, max=256, help="Processes that send.", show_default="by the load"),
    ] = None,
    report_json: ReportJsonFlag = None,
    report_html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the page here.", show_default="sweep.html"),
    ] = None,
) -> None:
    """Load a server with streaming requests. Exits with 1 if any of them fails."""
    from stoker.tools.bench import report
    from stoker.tools.bench.endpoint import Endpoint
    from stoker.tools.bench.load import Objectives, Sweep, run_load
    from stoker.tools.bench.page import render_page
    from stoker.tools.bench.workload import random_text_requests

    levels = _read_levels(concurrency, rate)
    report_html = report_html or (Path("sweep.html") if len(levels) > 1 else None)
    report.check_writable(report_json)
    report.check_writable(report_html)
    SamplingParams(temperature=temperature, top_p=top_p)
    if dataset and shared_prefix_len:
        raise ConfigError("A dataset brings its own prompts: leave out --shared-prefix-len.")
    if num_prefixes > 1 and not shared_prefix_len:
        raise ConfigError("--num-prefixes needs --shared-prefix-len.")
    from_dataset = _read_dataset(dataset, num_requests, input_len, output_len)
    input_len, output_len = input_len or _DEFAULT_LEN, output_len or _DEFAULT_LEN
    workload = str(dataset or f"{input_len} random words in, {output_len} tokens out")
    if shared_prefix_len:
        workload += f", {num_prefixes} shared prefixes of {shared_prefix_len} words"
    endpoint = Endpoint(
        url=url,
        model=model,
        chat=chat,
        api_key=api_key,
        # OpenAI's default temperature is 1, which a top-p alone should keep.
        temperature=float(top_p is not None) if temperature is None else temperature,
        top_p=top_p,
        ignore_eos=ignore_eos,
        extra_body=_read_extra_body(extra_body),
        timeout_s=timeout,
    ).with_model()
    sweep = Sweep(
        url=endpoint.request_url,
        model=endpoint.model,
        workload=workload,
        temperature=endpoint.temperature,
        top_p=top_p,
        objectives=Objectives(
            first_token_ms=goodput_first_token_ms, per_token_ms=goodput_per_token_ms
        ),
        levels=[],
    )
    if warmup:
        run_load(endpoint, random_text_requests(warmup, 8, min(output_len, 8)), concurrency=warmup)
    for index, (users, arrivals_per_s) in enumerate(levels):
        level_seed = None if seed is None else seed + index  # No level finds another's prefixes.
        requests = from_dataset or random_text_requests(
            num_requests or _default_count(users, arrivals_per_s),
            input_len,
            output_len,
            shared_prefix_len=shared_prefix_len,
            num_prefixes=num_prefixes,
            seed=level_seed,
        )
        result = run_load(
            endpoint,
            requests,
            concurrency=users,
            rate=arrivals_per_s,
            objectives=sweep.objectives,
            num_processes=processes,
            seed=level_seed,
        )
        print(report.format_load(result), end="\n\n", flush=True)
        # Written after each level, so that a server that dies under load leaves the curve so far.
        sweep.levels.append(result)
        if report_json:
            report.write_json(report_json, sweep)
        if report_html:
            report.write_text(report_html, render_page(sweep))
    if report_html:
        print(f"Wrote {report_html}")
    if any(level.errors for level in sweep.levels):
        raise typer.Exit(1)


def _read_dataset(
    path: Path | None, num_requests: int | None, input_len: int | None, output_len: int | None
) -> list["BenchRequest"]:
    from stoker.tools.bench.workload import read_dataset

    if path and (input_len or output_len):
        raise ConfigError("A dataset brings its own lengths: leave out --input-len, --output-len.")
    return read_dataset(path, num_requests) if path else []


def _read_extra_body(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ConfigError(f"--extra-body must be a JSON object. {error}.") from None


def _queued_count(device: str, request_len: int) -> int:
    """About as many tokens whatever the lengths, and so about as much time."""
    return max((16 if device == "cpu" else 8192) * 2 * _DEFAULT_LEN // request_len, 8)


def _default_count(users: int | None, rate: float | None = None) -> int:
    """Eight requests from each user, or thirty seconds of arrivals."""
    return 8 * users if users else max(8, math.ceil(30 * (rate or 0)))


def _read_levels(
    concurrency: str | None, rate: str | None
) -> list[tuple[int | None, float | None]]:
    if rate is None:
        return [(users, None) for users in _read_list("--concurrency", concurrency or "1", int)]
    if concurrency is not None:
        raise ConfigError("Give --concurrency or --rate, and not both.")
    return [(None, arrivals) for arrivals in _read_list("--rate", rate, float)]


def _read_list(flag: str, text: str, kind: type[_Level]) -> list[_Level]:
    try:
        values = [kind(item) for item in text.replace(",", " ").split()]
    except ValueError:
        values = []
    if not values or not all(0 < value < math.inf for value in values):
        raise ConfigError(f"{flag} takes numbers above 0, such as 1,4,16, not {text!r}.")
    return values
