"""The HTTP load generator, against a scripted server on loopback."""

import json
import threading
from array import array
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

from stoker import StokerError
from stoker.cli.main import app
from stoker.tools.bench.client import StreamTimer
from stoker.tools.bench.endpoint import Endpoint
from stoker.tools.bench.load import Objectives, poisson_arrivals, run_load, summarize
from stoker.tools.bench.traces import JobResult, StreamError, Trace
from stoker.tools.bench.workload import random_text_requests

MODEL = "<b>[red]model</b>"


def events(*chunks):
    return "".join(f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n" for chunk in chunks)


def usage(num_tokens):
    counts = {"prompt_tokens": 9, "completion_tokens": num_tokens}
    return {"choices": [], "usage": counts | {"prompt_tokens_details": {"cached_tokens": 2}}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": MODEL}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append((self.path, self.headers["Authorization"], body))
        if self.server.barrier:
            self.server.barrier.wait(timeout=30)
        if self.server.refuses(body):
            self.reply(429, json.dumps({"error": {"message": "<i>full</i>\x1b[2J"}}))
        else:  # Two chunks, however many tokens: counts must come from the usage.
            text = {"choices": [{"text": "é"}]}
            counts = usage(min(body["max_tokens"], self.server.most_tokens))
            self.reply(200, events(*[text] * self.server.num_chunks, counts) + "data: [DONE]\n\n")

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.received, server.barrier, server.refuses = [], None, lambda body: False
        server.most_tokens, server.num_chunks = 10**9, 2
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def bench(server, *arguments):
    return CliRunner().invoke(app, ["bench", "serve", server.url, *map(str, arguments)])


def test_stream_is_read_however_it_is_split():
    role = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
    word = {"choices": [{"delta": {"content": "é"}}]}
    stream = (": ping\n\n" + events(role, word, word, usage(5)) + "data: [DONE]").encode()
    for cut in range(len(stream)):
        timer = StreamTimer(trace := Trace(0.0))
        timer.feed(stream[:cut], 1.0)
        timer.feed(stream[cut:], 1.0)
        timer.finish(2.0)
        assert (trace.input_tokens, trace.output_tokens, trace.cached_tokens) == (9, 5, 2)
        assert len(array("f", trace.gaps_s)) == 1

    timer = StreamTimer(trace := Trace(0.0))
    for now, chunk in [(1.0, role), (2.0, word), (2.5, word), (4.0, word), (5.0, usage(3))]:
        timer.feed(events(chunk).encode(), now)
    timer.feed(b"data: [DONE]\n\n", 6.0)
    timer.finish(6.0)
    assert (trace.first_token, trace.last_token) == (2.0, 4.0)
    assert list(array("f", trace.gaps_s)) == [0.5, 1.5]


def test_calls_are_output_and_each_choice_is_timed_apart():
    timer = StreamTimer(trace := Trace(0.0))
    for now in (1.0, 1.5, 2.0):
        calls = ({"choices": [{"index": i, "delta": {"tool_calls": [{}]}}]} for i in range(2))
        timer.feed(events(*calls).encode(), now)
    timer.feed(events(usage(6)).encode() + b"data: [DONE]", 3.0)
    timer.finish(3.0)
    trace.finished = 3.0
    result = summarize([JobResult([trace], 0.1)], 1, None, Objectives())
    assert (result.first_token_ms.p50, result.per_token_ms.p50) == (1000, 500)
    assert list(array("f", trace.gaps_s)) == [0.5] * 4


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        (events({"choices": [{"text": "a"}]}), "ended early"),
        (events({"choices": [{"text": "a", "finish_reason": "length"}]}), "include_usage"),
        (events({"error": {"message": "The engine failed"}}), "The engine failed"),
        ("data: <html>\n", "not in OpenAI's format"),
    ],
)
def test_bad_stream_is_a_failure(stream, cause):
    timer = StreamTimer(Trace(0.0))
    with pytest.raises(StreamError, match=cause):
        timer.feed(stream.encode(), 1.0)
        timer.finish(1.0)


def test_throughput_and_goodput():
    good = Trace(10.0, 10.5, 10.9, 11.0, output_tokens=11)
    late = Trace(10.0, 12.0, 12.1, 12.1, output_tokens=11)
    slow = Trace(11.0, 11.1, 13.1, 14.0, output_tokens=18)
    failed = Trace(10.0, finished=10.1, error="HTTP 429")
    results = [JobResult([good, late], 0.1), JobResult([slow, failed], 0.2)]
    result = summarize(results, 4, None, Objectives())
    assert (result.output_tokens_per_s, result.requests_per_s) == (10, 0.75)
    assert (result.goodput_tokens_per_s, result.goodput_requests_per_s) == (2.75, 0.25)
    assert (result.first_token_ms.p50, result.first_token_ms.max) == (500, 2000)
    assert result.errors == {"HTTP 429": 1}


def test_arrivals_are_poisson():
    gaps = np.diff(poisson_arrivals(20_000, rate=50, seed=0))
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.03)


def test_users_run_at_once_across_processes(server):
    server.barrier = threading.Barrier(5)  # Opens only while five requests are in flight.
    requests = random_text_requests(15, 6, 7)
    result = run_load(Endpoint(url=server.url), requests, concurrency=5, num_processes=2)
    assert (result.errors, result.output_tokens, result.num_client_processes) == ({}, 105, 2)
    sent = sorted(body["prompt"] for _, _, body in server.received)
    assert sent == sorted(request.prompt for request in requests)


def test_chat_at_a_rate(server):
    flags = "--rate 500 --num_requests 6 --chat --no-ignore-eos --api-key k --top-p 0.9 --warmup 0"
    assert bench(server, *flags.split()).exit_code == 0
    assert len(server.received) == 6
    path, authorization, body = server.received[0]
    assert (path, authorization) == ("/v1/chat/completions", "Bearer k")
    assert (body["model"], body["temperature"], body["top_p"]) == (MODEL, 1, 0.9)
    assert len(body["messages"][0]["content"].split()) == 128
    assert "ignore_eos" not in body


def test_sweep_writes_a_page_and_reports_failures(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.refuses = lambda body: len(server.received) == 4
    done = bench(server, "--concurrency", "1,2", "--output_len", 3, "--report_json", "report.json")
    assert done.exit_code == 1
    assert "1 failed: HTTP 429: <i>full</i> [2J" in done.output
    levels = json.loads((tmp_path / "report.json").read_text())["levels"]
    assert [(level["concurrency"], level["output_tokens"]) for level in levels] == [
        (1, 21),
        (2, 48),
    ]

    page = (tmp_path / "sweep.html").read_text()
    assert "&lt;b&gt;[red]model" in page and "&lt;i&gt;full" in page
    assert not any(markup in page for markup in ("<b>", "<i>", "<script", "src=", "href="))
    chart = ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>") + 6])
    assert [len(line.get("points").split()) for line in chart.iter("polyline")] == [2, 2]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--concurrency 1,x", "numbers above 0"),
        ("--rate nan", "numbers above 0"),
        ("--rate 1 --concurrency 1", "not both"),
        ("--top-p 2", "top_p"),
        ("--num-prefixes 2", "needs --shared-prefix-len"),
        ("--dataset absent.jsonl", "No such file"),
        ("--report-json absent/report.json", "Cannot write"),
    ],
)
def test_bad_flags_send_nothing(server, flags, cause):
    error = bench(server, *flags.split()).exception
    assert isinstance(error, StokerError) and cause in str(error)
    assert server.received == []


def test_server_that_refuses_or_has_stopped(server):
    server.refuses = lambda body: True
    assert "Every request failed. HTTP 429" in str(bench(server).exception)
    server.shutdown()
    server.server_close()
    assert "Is the server running?" in str(bench(server).exception)


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/completions"])
def test_url_forms(server, suffix):
    assert Endpoint(url=server.url + suffix).request_url == f"{server.url}/v1/completions"
    with pytest.raises(StokerError, match="must look like"):
        Endpoint(url=server.url.removeprefix("http://") + suffix)


def test_extra_fields_are_sent_and_short_outputs_are_reported(server):
    assert "ended early" not in bench(server, "--output-len", 9).output
    bench(server, "--extra-body", '{"tag": 1}')
    assert server.received[-1][2]["tag"] == 1
    server.most_tokens = 8
    done = bench(server, "--output-len", 9)
    assert "Outputs ended early: 64 tokens of the 72" in done.output
    assert "--extra-body" in str(bench(server, "--extra-body", "[]").exception)


def test_a_result_larger_than_a_pipe_arrives_when_python_is_unbuffered(server, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    server.num_chunks = 20_000
    requests = random_text_requests(4, 2, 5)
    result = run_load(Endpoint(url=server.url), requests, concurrency=2, num_processes=2)
    assert (result.num_requests, result.errors) == (4, {})
