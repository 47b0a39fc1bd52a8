"""One server with tenants, adapters, drafts and tracing, as an operator would start it."""

import gzip
import json
import re
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import anthropic
import grpc
import numpy as np
import openai
import pytest
import torch
import tritonclient.grpc as grpcclient
import uvloop
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from stoker.server.frontend import Frontend
from stoker.server.settings import ServerOptions, ServerSettings
from tests.support.adapters import save_adapter
from tests.support.oracle import load_oracle
from tests.support.servers import wait_for
from tests.support.texts import word_tokenizer
from tests.support.tritonserver import TritonServer, tensors

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PROMPT = [5, 9, 200, 17, 4, 31]
TEXT = " ".join(f"w{index}" for index in PROMPT)
ASK = {"model": "m", "prompt": PROMPT, "max_tokens": 6, "temperature": 0}
IDS = {"input_ids": PROMPT, "input_lengths": 6, "request_output_len": 6}
TENANTS = """
tenants:
  one: {keys: [one-key, 0123]}
  two: {keys: two-key}
  left: {keys: left-key, cache_group: team}
  right: {keys: right-key, cache_group: team}
  rare: {keys: rare-key, requests_per_minute: 1}
  brief: {keys: brief-key, tokens_per_minute: 2}
  single: {keys: single-key, max_concurrent_requests: 1}
admin_keys: [admin-key]
"""


def key(name):
    return {"authorization": f"Bearer {name}-key"}


def greedy(model):
    ids = model.generate(input_ids=torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False)
    return ids[0, len(PROMPT) :].tolist()


def words(ids):
    return "".join(f" w{index}" for index in ids)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("production")
    model = shutil.copytree(tiny_llama, folder / "model")
    word_tokenizer([f"▁w{index}" for index in range(256)]).save(str(model / "tokenizer.json"))
    (model / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 16384}))
    (folder / "tenants.yaml").write_text(TENANTS)
    return folder


@pytest.fixture(scope="module")
def peft(folder, tiny_llama):
    options = {"target_modules": "all-linear", "rank_pattern": {"v_proj": 2}}
    return {
        name: save_adapter(tiny_llama, folder / "adapters" / name, seed=seed, **options)
        for seed, name in enumerate(["red", "blue"])
    }


@pytest.fixture(scope="module")
def expected(peft, tiny_llama):
    outputs = {name: greedy(x) for name, x in (peft | {"m": load_oracle(tiny_llama)}).items()}
    assert len(set(map(tuple, outputs.values()))) == 3
    return outputs


@pytest.fixture(scope="module")
def collector():
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.server.spans += [span for x in resource.scope_spans for span in x.spans]
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as collector:
        collector.spans = []
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector
        collector.shutdown()


@pytest.fixture(scope="module")
def server(folder, peft, collector):
    (folder / "settings.yaml").write_text(
        f"served-model-name: m\nnum_frontends: 2\nmax_batch_size: 2\nmax_queue_size: 7\n"
        f"tenants: {folder}/tenants.yaml\nlog_format: json\nlog_requests: true\n"
        "kv_cache_config: {tokens_per_block: 2, max_tokens: 32768}\nallow_lora_loading: yes\n"
        "allow_routing: yes\n"
        "speculative_config: {decoding_type: NGram}\nallowed_origins: [https://app.example]\n"
        f"lora_config: {{lora_dir: [{folder}/adapters], max_loras: 3}}\nprofile_dir: {folder}/p\n"
    )
    traces = ("--otlp-traces-endpoint", f"http://127.0.0.1:{collector.server_port}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")
        patch.setenv("STOKER_MAX_STALL_SECONDS", "1")
        patch.setenv("STOKER_MAX_LORAS", "4")
        server = TritonServer(folder / "model", "--config", folder / "settings.yaml", *traces)
    server.headers = key("one")
    with server:
        yield server
        assert "Traceback" not in server.log


def complete(server, tenant="one", **fields):
    status, headers, text = server.fetch("/v1/completions", ASK | fields, key(tenant))
    return status, headers, json.loads(text)


def text_from(server, model):
    return complete(server, model=model)[2]["choices"][0]["text"]


def infer(server, tenant="one", **values):
    with grpcclient.InferenceServerClient(server.grpc_target) as client:
        inputs = tensors(grpcclient, **IDS | values, exclude_input_in_output=True)
        return client.infer("tensorrt_llm", inputs, headers=key(tenant))


@contextmanager
def endless(server, count, tenant="one", model="m"):
    ask = ASK | {"model": model, "max_tokens": 16000, "stream": True}
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=f"{tenant}-key", max_retries=0)
    with client, ExitStack() as streams:
        yield [streams.enter_context(client.completions.create(**ask)) for _ in range(count)]
    wait_for(lambda: server.scrape()("nv_trt_llm_inflight_request_count") == 0)
    assert server.scrape()("vllm:kv_cache_usage_perc") == 0


def test_an_adapter_is_chosen_by_model_on_every_route(server, expected):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="0123")
    assert {x.id: getattr(x, "parent", None) for x in client.models.list()} == {
        "m": None,
        "red": "m",
        "blue": "m",
    }
    messages = [{"role": "user", "content": TEXT}]
    other = anthropic.Anthropic(base_url=server.url, api_key="two-key")
    for name, ids in expected.items():
        ask = {"model": name, "extra_body": {"temperature": 0}}
        chat = client.chat.completions.create(**ask, messages=messages, max_tokens=6)
        texts = [
            text_from(server, name),
            chat.choices[0].message.content,
            client.responses.create(**ask, input=TEXT, max_output_tokens=6).output_text,
            other.messages.create(**ask, messages=messages, max_tokens=6).content[0].text,
        ]
        assert {text.strip() for text in texts} == {words(ids).strip()} and chat.model == name
    reply = server.generate("red", text_input=TEXT, max_tokens=6, exclude_input_in_output=True)
    assert (reply["model_name"], reply["text_output"]) == ("red", words(expected["red"]))


def test_a_name_is_loaded_again_in_every_front_end(server, expected, folder):
    def admin(verb, **body):
        return server.fetch(f"/v1/{verb}_lora_adapter", {"lora_name": "x"} | body, key("admin"))

    for name in ("red", "blue"):
        path = str(folder / "adapters" / name)
        assert admin("load", lora_path=path)[0] == (200 if name == "red" else 400)
        assert admin("load", lora_path=path, load_inplace=True)[0] == 200
        with ThreadPoolExecutor(6) as pool:
            texts = set(pool.map(text_from, [server] * 12, ["x"] * 12))
        assert texts == {words(expected[name])}
    assert [admin("unload")[0], admin("unload")[0]] == [200, 404]
    assert {complete(server, model="x")[0] for _ in range(6)} == {404}

    wrong = shutil.copytree(folder / "adapters" / "red", folder / "wrong")
    (wrong / "adapter_config.json").write_text('{"r": 3}')
    status, _, text = admin("load", lora_path=str(wrong))
    assert status == 400 and "matrices" in text
    assert admin("load", lora_path=str(wrong), lora_name="m")[0] == 400


def test_triton_clients_send_an_adapter_once(server, peft, expected):
    names = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "down_proj", "up_proj"]
    rows, config = [], []
    for name, module in peft["red"].named_modules():
        if (last := name.rpartition(".")[2]) in names:
            down, up = (x["default"].weight.detach() for x in (module.lora_A, module.lora_B))
            rows.append(torch.cat([down.flatten(), up.flatten() * module.scaling["default"]]))
            config.append([1 + names.index(last), int(name.split(".")[4]), len(down)])
    weights = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)[None].half().numpy()
    task = {"lora_task_id": np.array([[7]], np.uint64)}
    sent = task | {"lora_weights": weights, "lora_config": np.array([config], np.int32)}
    for values in (sent, task, task, task):
        assert infer(server, **values).as_numpy("output_ids").ravel().tolist() == expected["red"]
    with pytest.raises(InferenceServerException, match="task 7 not found"):
        infer(server, "two", **task)
    with pytest.raises(InferenceServerException, match=r"needs \d+ values"):
        infer(server, **sent | {"lora_weights": weights[..., :9].copy()})


def test_a_clients_drafts_are_verified_and_counted(server, expected):
    result = infer(server, draft_input_ids=expected["m"], return_perf_metrics=True)
    assert result.as_numpy("output_ids").ravel().tolist() == expected["m"]
    num_accepted = result.as_numpy("total_accepted_draft_tokens").item()
    assert 0 < num_accepted == result.as_numpy("total_draft_tokens").item()
    assert result.as_numpy("acceptance_rate").item() == 1
    value = server.scrape()
    wait_for(lambda: server.scrape()("stoker_accepted_tokens_total") >= num_accepted)
    assert value("stoker_drafted_tokens_total") >= value("stoker_accepted_tokens_total")


def count_drafts(server, route, stream):
    """Whichever token comes first, the prompt has a wrong draft for what follows it."""
    text = " ".join(f"w9 w{index}" for index in range(256)) + " w9"
    ask = {"messages": [{"role": "user", "content": text}], "max_tokens": 24}
    if route == "responses":
        ask = {"input": text, "max_output_tokens": 24}
    elif route == "chat/completions" and stream:
        ask["stream_options"] = {"include_usage": True}
    ask |= {"model": "m", "temperature": 0, "stream": stream}
    _, _, reply = server.fetch(f"/v1/{route}", ask)
    field = "completion" if route == "chat/completions" else "output"
    details = json.loads(re.findall(rf'"{field}_tokens_details": ?(\{{.*?\}})', reply)[-1])
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_usage_counts_accepted_and_rejected_drafts(server, route, stream):
    count_drafts(server, route, stream)  # This output is the next one's second draft.
    accepted, rejected = count_drafts(server, route, stream)
    assert 0 < rejected <= 10 < accepted < 24  # A draft has up to 10 tokens.


def test_routers_see_running_and_waiting_adapters(server):
    labels = 'max_lora="4",model_name="m",running_lora_adapters="red",waiting_lora_adapters="blue"'
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="one-key")
    with (
        endless(server, 2, model="red"),
        client.completions.create(**ASK | {"model": "blue"}, stream=True),
    ):
        assert wait_for(lambda: labels in server.fetch("/metrics")[2])


def test_every_route_needs_its_key(server):
    async def read_table():
        unset = dict.fromkeys(("served_name", "http_fd", "metrics_fd", "grpc_target"))
        options = ServerOptions(http=None)
        settings = ServerSettings(
            options=options, folder="", num_frontends=1, start_time=0, **unset
        )
        return Frontend(settings, 0).table

    open_paths, admin_paths = set(), set()
    for _, route in uvloop.run(read_table()):
        path = re.sub(r"\{(name|version)[^}]*\}", "1", route.path)
        path = re.sub(r"\{_.*(sharedmemory|trace/setting).*", r"\1", path)
        path = path.replace("sharedmemory", "cudasharedmemory/status")
        body = b"[" if route.method == "POST" else None
        callers = ({}, key("wrong"), key("one"), key("admin"))
        none, wrong, tenant, admin = (server.fetch(path, body, each)[0] for each in callers)
        assert none == wrong and tenant != 401 and admin not in (401, 403), path
        open_paths |= {path} if none != 401 else set()
        admin_paths |= {path} if tenant == 403 else set()
    models = {"/v2/models/1/ready", "/v2/models/1/versions/1/ready"}
    assert open_paths - models == {
        "/",
        "/health",
        "/health_generate",
        "/ping",
        "/health/live",
        "/v2/health/live",
        "/v2/health/ready",
    }
    assert {"/admin/profile", "/v1/load_lora_adapter", "/v2/repository/models/1/load"} < admin_paths
    assert {"/admin/link", "/admin/link/text", "/admin/workers"} < admin_paths
    assert server.fetch("/unknown", None, {})[0] == 401


def test_every_grpc_call_needs_its_key(server):
    service, open_calls = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"], set()
    with grpc.insecure_channel(server.grpc_target) as channel:
        for name in service.methods_by_name:
            replies = channel.stream_stream(f"/{service.full_name}/{name}")(iter([b""]))
            with suppress(grpc.RpcError):
                list(replies)
            if replies.code() != grpc.StatusCode.UNAUTHENTICATED:
                open_calls.add(name)
    assert open_calls == {"ServerLive", "ServerReady", "ModelReady"}


def test_tenants_and_salts_keep_prefixes_apart(server):
    def is_cached(tenant, **fields):
        usage = complete(server, tenant, prompt=[77] * 12, **fields)[2]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [is_cached(x) for x in ("one", "two", "one", "left", "right")] == [0, 0, 1, 0, 1]
    assert [is_cached("one", cache_salt=salt) for salt in "aba"] == [0, 0, 1]
    assert not is_cached("two", cache_salt="a")


def test_quotas_refuse_with_a_time_to_come_back(server):
    for tenant, what in (("rare", "requests"), ("brief", "tokens")):
        assert complete(server, tenant)[0] == 200
        for _ in range(4):
            status, headers, reply = complete(server, tenant)
            assert status == 429 and int(headers["Retry-After"]) > 1
            assert f"{what} a minute" in reply["error"]["message"]
    with endless(server, 1, "single"):
        assert complete(server, "single")[0] == 429
    assert complete(server, "single")[0] == 200


def test_a_flood_is_refused_while_a_light_tenant_goes_next(server):
    with endless(server, 9) as flood, ThreadPoolExecutor(1) as pool:
        status, headers, _ = complete(server)
        assert (status, headers["Retry-After"]) == (429, "1")
        assert server.fetch("/v2/models/tensorrt_llm/generate", IDS)[0] == 503
        assert complete(server, "two", deadline_seconds=0.05)[0] == 504
        light = pool.submit(complete, server, "two", return_perf_metrics=True)
        wait_for(lambda: server.scrape()("vllm:num_requests_waiting") == 8)
        next(flood[0])
        flood[0].close()  # One slot comes free, and any of the flood would keep it.
        timings = light.result(30)[2]["perf_metrics"]
    assert timings["queue_seconds"] > 0 and (timings["output_tokens"], timings["pauses"]) == (6, 0)


def test_a_client_that_stops_reading_is_dropped(server):
    before = server.scrape()("stoker_requests_total", outcome="cancelled")
    body = json.dumps(ASK | {"max_tokens": 16000, "logprobs": 100, "n": 2, "stream": True})
    head = f"Host: localhost\r\nX-Api-Key: one-key\r\nContent-Length: {len(body)}"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_for(lambda: server.scrape()("stoker_requests_total", outcome="cancelled") > before, 90)
    assert server.scrape()("vllm:kv_cache_usage_perc") == 0


def test_only_allowed_origins_may_call(server):
    def call(origin, method="POST", **more):
        headers = key("one") | {"Origin": origin} | more
        status, headers, _ = server.fetch("/v1/completions", ASK, headers, method)
        return status, headers["Access-Control-Allow-Origin"]

    assert call("https://other.example") == call("null") == (403, None)
    assert call(server.url) == (200, None)
    assert call("https://app.example") == (200, "https://app.example")
    preflight = {"Access-Control-Request-Method": "POST", "authorization": ""}
    assert call("https://app.example", "OPTIONS", **preflight) == (204, "https://app.example")


def test_logs_and_traces_have_the_requests_id_and_never_its_text(server, collector):
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = key("two") | {"X-Request-Id": "r-1", "traceparent": f"00-{trace_id}-{'1' * 16}-01"}
    reply = server.fetch("/v1/completions", ASK | {"prompt": "w123 w124"}, headers)
    assert reply[1]["X-Request-Id"] == "r-1"
    assert server.fetch("/health", None, {"X-Request-Id": "<b> x"})[1]["X-Request-Id"].isalnum()
    lines = [json.loads(line) for line in server.log.splitlines()]
    (line,) = [each for each in lines if each.get("request_id") == "r-1"]
    assert (line["tenant"], line["prompt_tokens"], line["outcome"]) == ("two", 2, "length")
    with pytest.raises(InferenceServerException):
        client = grpcclient.InferenceServerClient(server.grpc_target)
        client.infer("tensorrt_llm", [], request_id="r-2", headers=key("two"))
    (line,) = (json.loads(line) for line in server.log.splitlines() if '"r-2"' in line)
    assert line["status"] == "INVALID_ARGUMENT"
    assert "w123" not in server.log and "-key" not in server.log

    def names():
        return {span.name for span in collector.spans if span.trace_id.hex() == trace_id}

    assert wait_for(lambda: "llm_request" in names()) and {"queue", "prefill"} < names()


def test_dashboards_and_alerts_name_series_that_exist(server):
    deploy = Path(__file__).parents[2] / "deploy"
    files = ("grafana.json", "helm/alerts.yaml", "../src/stoker/server/status_page.html")
    text = "".join((deploy / name).read_text() for name in files)
    named = set(re.findall(r"\b(?:stoker_|vllm:|nv_)\w+", text))
    served = set(re.findall(r"^(?:# TYPE )?([\w:]+)", server.fetch("/metrics")[2], re.MULTILINE))
    only_with_a_gpu = {"nv_gpu_utilization", "nv_gpu_memory_used_bytes"}
    assert len(named) > 10 and named - served <= only_with_a_gpu


def test_an_admin_takes_a_profile(server):
    with endless(server, 1):
        status, _, text = server.fetch("/admin/profile", {"seconds": 0.05}, key("admin"))
    assert status == 200, text
    with gzip.open(json.loads(text)["traces"][0]) as file:
        assert any(x.get("name", "").startswith("aten::") for x in json.load(file)["traceEvents"])


def test_a_dead_engine_is_started_again_with_its_adapters(server, expected):
    with endless(server, 3) as streams:
        server.engines().pop().kill()
        for stream in streams:
            with pytest.raises(openai.APIError, match="was killed"):
                list(stream)
        assert server.fetch("/health/live")[0] == 200
        assert text_from(server, "red") == words(expected["red"])  # It waits for the new engine.
    assert wait_for(lambda: server.fetch("/health")[0] == 200) and len(server.engines()) == 1
