"""The real tritonclient against `stoker serve MODEL`, with a real model and two front ends."""

import asyncio
import json
import urllib.request

import grpc
import numpy as np
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.grpc.aio as grpcaio
import tritonclient.http as httpclient
import tritonclient.http.aio as httpaio
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from tests.support.servers import wait_for
from tests.support.texts import COMMA, FOX
from tests.support.tritonserver import Stream, TritonServer, is_final, tensors, text_of

ASK = {"text_input": FOX, "max_tokens": 3, "exclude_input_in_output": True}
ANSWER = " blue whale,"
BLUE, WHALE, PARIS = 4461, 15682, 7042
ENDLESS = {"text_input": FOX, "max_tokens": 900, "end_id": -1, "stream": True}
FRANCE = ASK | {"text_input": "The capital of France is", "max_tokens": 1}


@pytest.fixture(scope="module")
def server(smollm):
    flags = ("--dtype", "float32", "--max-seq-len", "1024", "--tokens-per-block", "8")
    flags += ("--served-model-name", "m", "--num-frontends", "2")
    with TritonServer(smollm, *flags, "--metrics-config", "summary_latencies=true") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(params=[httpclient, grpcclient], ids=["http", "grpc"])
def either(request, server):
    module = request.param
    target = server.http_target if module is httpclient else server.grpc_target
    with module.InferenceServerClient(target) as client:
        yield module, client


@pytest.fixture(scope="module")
def fox_ids(server):
    ids = server.call("/tokenize", {"prompt": FOX})[1]["tokens"]
    return {"input_ids": ids, "input_lengths": len(ids)}


def infer(client, model="ensemble", **values):
    return client.infer(model, tensors(grpcclient, **values))


def completion(server, **fields):
    return server.call("/v1/completions", {"prompt": FOX} | fields)[1]["choices"][0]["text"]


def test_health_metadata_and_config(either):
    module, client = either
    as_json = {"as_json": True} if module is grpcclient else {}
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("ensemble", "1") and not client.is_model_ready("ensemble", "2")
    assert "statistics" in client.get_server_metadata(**as_json)["extensions"]
    first = client.get_model_metadata("tensorrt_llm", **as_json)["inputs"][0]
    assert (first["name"], list(map(int, first["shape"]))) == ("input_ids", [-1, -1])
    config = client.get_model_config("ensemble", **as_json)
    steps = config.get("config", config)["ensemble_scheduling"]["step"]
    assert all(client.is_model_ready(step["model_name"]) for step in steps) and len(steps) == 3
    index = client.get_model_repository_index(**as_json)
    assert [row["state"] for row in (index["models"] if as_json else index)] == ["READY"] * 5
    with pytest.raises(InferenceServerException, match="unknown model: 'nobody'"):
        client.get_model_metadata("nobody")


def test_unsupported_calls_say_so(either):
    _, client = either
    for call, message in (
        (lambda: client.register_system_shared_memory("r", "/r", 4), "Shared memory is not"),
        (client.get_cuda_shared_memory_status, "Shared memory is not"),
        (client.get_trace_settings, "tracing"),
        (lambda: client.unload_model("ensemble"), "--model-control-mode explicit"),
    ):
        with pytest.raises(InferenceServerException, match=message):
            call()


def test_every_blocking_call_gives_the_openai_routes_text(server, either):
    module, client = either
    assert completion(server, max_tokens=3, temperature=0) == ANSWER
    for model in ("ensemble", "tensorrt_llm_bls"):
        assert text_of(client.infer(model, tensors(module, **ASK))) == ANSWER
    inputs = tensors(module, text_input=FOX, max_tokens=3)
    result = (
        client.infer("ensemble", inputs, request_compression_algorithm="gzip")
        if (module is httpclient)
        else client.infer("ensemble", inputs, compression_algorithm="gzip")
    )
    assert text_of(result) == FOX + ANSWER


def test_asynchronous_clients(server):
    async def requests():
        inputs = tensors(grpcclient, **ASK, stream=True)
        yield {"model_name": "ensemble", "inputs": inputs, "enable_empty_final_response": True}

    async def ask():
        async with (
            httpaio.InferenceServerClient(server.http_target) as over_http,
            grpcaio.InferenceServerClient(server.grpc_target) as over_grpc,
        ):
            results = await asyncio.gather(
                over_http.infer("ensemble", tensors(httpclient, **ASK)),
                over_grpc.infer("ensemble", tensors(grpcclient, **ASK)),
            )
            return results, [result async for result, _ in over_grpc.stream_infer(requests())]

    results, streamed = asyncio.run(ask())
    assert list(map(text_of, results)) == [ANSWER, ANSWER]
    assert list(map(text_of, streamed)) == [" blue", " whale", ","]
    assert list(map(is_final, streamed)) == [False, False, True]


def test_json_tensors_and_chosen_outputs(server):
    inputs = tensors(httpclient, **ASK)
    inputs[0].set_data_from_numpy(np.array([[FOX]], object), binary_data=False)
    outputs = [httpclient.InferRequestedOutput("text_output", binary_data=False)]
    with httpclient.InferenceServerClient(server.http_target) as client:
        reply = client.infer("ensemble", inputs, outputs=outputs, request_id="a").get_response()
    assert reply["id"] == "a"
    assert reply["outputs"] == [
        {"name": "text_output", "datatype": "BYTES", "shape": [1], "data": [ANSWER]}
    ]


def test_generate_and_generate_stream(server):
    body = {"text_input": [FOX], "bad_words": "", "stop_words": "", "parameters": {"max_tokens": 3}}
    assert server.generate("ensemble", **body)["text_output"] == FOX + ANSWER
    path = "/v2/models/ensemble/versions/1/generate_stream"
    status, headers, text = server.fetch(path, body | {"stream": True, "x\r\ny": 1})
    events = [json.loads(line.removeprefix("data: ")) for line in text.split("\n\n") if line]
    assert [event["text_output"] for event in events] == [" blue", " whale", ","]
    assert (status, headers["Content-Type"]) == (200, "text/event-stream; charset=utf-8")
    assert headers["X-Stoker-Ignored-Fields"] == "x%0D%0Ay"
    assert server.call(path, {"text_input": FOX})[0] == 400
    assert len(server.call("/v2/models")[1]["models"]) == 5


def test_a_seed_samples_as_on_the_openai_route(server, client):
    options = {"max_tokens": 5, "temperature": 2.0, "top_k": 50}
    expected = completion(server, seed=7, **options)
    assert expected != completion(server, seed=8, **options)
    assert text_of(infer(client, **ASK | options, top_p=0.0, random_seed=7)) == expected


def test_the_end_id_is_left_out_and_does_not_cut_the_prompt(client, fox_ids):
    ask = fox_ids | {"request_output_len": 12, "end_id": COMMA}
    result = infer(client, "tensorrt_llm", **ask)
    assert result.as_numpy("output_ids").tolist() == [[[*fox_ids["input_ids"], BLUE, WHALE]]]
    assert result.as_numpy("sequence_length").tolist() == [[23]]
    result = infer(client, "tensorrt_llm", **ask, exclude_input_in_output=True)
    assert result.as_numpy("sequence_length").tolist() == [[2]]
    assert text_of(infer(client, **ASK, end_id=COMMA, stop_words="frog")) == " blue whale"


def test_the_steps_by_hand_give_the_ensembles_text(client):
    words = {"stop_words": ["no such", " whale,"]}
    assert text_of(infer(client, **ASK | {"max_tokens": 9}, **words)) == ANSWER
    before = infer(
        client,
        "preprocessing",
        QUERY=FOX,
        REQUEST_OUTPUT_LEN=9,
        STOP_WORDS_DICT=words["stop_words"],
    ).as_numpy
    generated = infer(
        client,
        "tensorrt_llm",
        input_ids=before("INPUT_ID"),
        input_lengths=before("REQUEST_INPUT_LEN"),
        request_output_len=before("REQUEST_OUTPUT_LEN"),
        stop_words_list=before("STOP_WORDS_IDS"),
        bad_words_list=before("BAD_WORDS_IDS"),
        embedding_bias=before("EMBEDDING_BIAS"),
        end_id=before("OUT_END_ID"),
    ).as_numpy
    ids, lengths = generated("output_ids"), generated("sequence_length")
    after = infer(client, "postprocessing", TOKENS_BATCH=ids, SEQUENCE_LENGTH=lengths)
    assert after.as_numpy("OUTPUT").tolist() == [(FOX + ANSWER).encode()]


def test_stop_words_as_ids_wait_for_the_least_length(client, fox_ids):
    ask = fox_ids | {"request_output_len": 3, "exclude_input_in_output": True}
    ask["stop_words_list"] = np.array([[[BLUE], [1]]], np.int32)
    results = (infer(client, "tensorrt_llm", **ask, min_length=least) for least in (0, 2))
    assert [each.as_numpy("sequence_length").item() for each in results] == [1, 3]


def test_a_row_gets_the_outputs_that_it_alone_asks_for(client):
    ask = {"input_ids": [[5, 6]] * 2, "input_lengths": [[2]] * 2, "request_output_len": [[1]] * 2}
    ask = {name: np.array(value, np.int32) for name, value in ask.items()}
    ask["return_log_probs"] = np.array([[False], [True]])
    ask["return_generation_logits"] = np.array([[True], [False]])
    output = infer(client, "tensorrt_llm", **ask).as_numpy
    assert output("output_log_probs")[1].item() < 0
    assert output("generation_logits").any(axis=(1, 2, 3)).tolist() == [True, False]


def test_logprobs_logits_and_counts(client):
    switches = ("log_probs", "context_logits", "generation_logits", "perf_metrics")
    switches += ("num_input_tokens", "num_output_tokens")
    output = infer(client, **FRANCE, **{f"return_{name}": True for name in switches}).as_numpy
    assert output("output_log_probs").tolist() == [[[pytest.approx(-0.7565, abs=0.002)]]]
    assert output("cum_log_probs").tolist() == [[pytest.approx(-0.7565, abs=0.002)]]
    assert output("context_logits").shape == (1, 5, 49152)
    assert output("generation_logits").argmax(-1).tolist() == [[[PARIS]]]
    assert output("context_logits")[0, -1].argmax() == PARIS
    assert (output("num_input_tokens").item(), output("num_output_tokens").item()) == (5, 1)
    events = ("arrival", "first_scheduled", "first_token", "last_token")
    times = [output(f"{event}_time_ns").item() for event in events]
    assert times == sorted(times) and times[0] > 0


def test_words_are_banned_and_favoured_and_a_guide_is_followed(client):
    assert "Paris" not in text_of(infer(client, **FRANCE, bad_words="Paris"))
    for weight in (50.0, 1000.0):
        bias = {"embedding_bias_words": " Rome", "embedding_bias_weights": weight}
        assert text_of(infer(client, **FRANCE, **bias)) == " Rome"
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[0-9]{2}"}
    assert text_of(infer(client, **FRANCE | {"max_tokens": 5}, **guide)).isdigit()


def test_beams_share_a_response_and_a_batchs_items_have_their_own(server):
    with Stream(server.grpc_target) as stream:
        (result,) = stream.ask("ensemble", **ASK, beam_width=2, return_log_probs=True)
        first, second = result.as_numpy("text_output")
        assert first.decode() == ANSWER != second.decode()
        assert np.diff(result.as_numpy("cum_log_probs")[0]) < 0
        results = stream.ask(
            "ensemble",
            text_input=np.array([[FOX], [FRANCE["text_input"]]], object),
            max_tokens=np.array([[3], [1]], np.int32),
            stream=np.array([[True], [True]]),
        )
    texts = ["", ""]
    for result in results:
        texts[result.as_numpy("batch_index").item()] += text_of(result)
    assert texts == [ANSWER, " Paris"]


def test_a_wrong_tensor_gets_tritons_error_and_the_stream_carries_on(server):
    wrong = {
        "data-type is 'INT64', but model 'ensemble' expects 'INT32'": np.array([[3]], np.int64),
        r"unexpected shape for input 'max_tokens' .* Expected \[-1,1\], got \[1,2\]": [3, 3],
        "batch size does not match other inputs": np.array([[3], [3]], np.int32),
        "max_tokens must be an integer of at least": -4,
    }
    with Stream(server.grpc_target) as stream:
        for message, value in wrong.items():
            with pytest.raises(InferenceServerException, match=message):
                stream.ask("ensemble", **ASK | {"max_tokens": value})
        with pytest.raises(InferenceServerException, match="is not UTF-8"):
            stream.ask("ensemble", **ASK | {"text_input": np.array([[b"\xff"]], object)})
        assert text_of(stream.ask("ensemble", **ASK)[0]) == ANSWER


def test_a_wrong_byte_count_ends_a_stream_only_if_the_client_asks(server):
    def request(raw):
        message = service_pb2.ModelInferRequest(model_name="preprocessing")
        message.inputs.add(name="QUERY", datatype="BYTES", shape=[1, 1])
        message.inputs.add(name="REQUEST_OUTPUT_LEN", datatype="INT32", shape=[1, 1])
        message.raw_input_contents.extend(raw)
        return message

    red, three = b"\3\0\0\0red", b"\3\0\0\0"
    requests = list(map(request, [(red, b"\3"), (red[:5], three), (red * 2, three), (red, three)]))
    with grpc.insecure_channel(server.grpc_target) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer
        *failures, success = call(iter(requests))
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            list(call(iter(requests), metadata=[("triton_grpc_error", "true")]))
    causes = ("Expected 4, got 1", "incomplete string data", "number of string elements 2")
    assert all(cause in each.error_message for cause, each in zip(causes, failures, strict=True))
    assert success.infer_response.outputs[0].name == "INPUT_ID"


def test_requests_are_counted_once_however_they_end(server):
    def change(name, **labels):
        labels = {"model": "tensorrt_llm"} | labels
        return server.scrape()(name, **labels) - before(name, **labels)

    before = server.scrape()
    with Stream(server.grpc_target) as stream:
        results = stream.ask(
            "ensemble", text_input=FOX, max_tokens=4, num_return_sequences=3, stream=True
        )
    assert {result.as_numpy("sequence_index").item() for result in results} == {0, 1, 2}
    for model in ("ensemble", "preprocessing", "tensorrt_llm", "postprocessing"):
        assert change("nv_inference_request_success", model=model) == 1
    assert (change("nv_llm_output_token_len_sum"), change("nv_llm_input_token_len_sum")) == (12, 21)
    assert change("nv_inference_request_failure") == 0

    with Stream(server.grpc_target) as stream:  # Leaving it cancels the request.
        stream.send("ensemble", **ENDLESS)
        stream.next()
        wait_for(lambda: change("nv_trt_llm_request_metrics", request_type="active") == 1)
    wait_for(lambda: change("nv_inference_request_failure", reason="CANCELED") == 1)
    assert change("nv_inference_request_success") == 1
    wait_for(lambda: change("nv_trt_llm_request_metrics", request_type="active") == 0)
    at_rest = server.scrape()
    for kind in ("active", "waiting", "context"):
        assert at_rest("nv_trt_llm_request_metrics", request_type=kind) == 0
    assert at_rest("nv_inference_pending_request_count") == 0


def test_stop_cancels_the_request_with_its_id_from_any_connection(server):
    with Stream(server.grpc_target) as stream:
        stream.send("ensemble", "7", **ENDLESS)
        stream.next()
        assert server.generate("ensemble", id="7", stop=True, **ASK)["id"] == "7"
        assert len(stream.until_final()) < 800


def test_metrics_keep_tritons_names_and_agree_with_the_statistics(server, client):
    infer(client, **ASK)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.metrics_url) as r:
        text = r.read().decode()
    assert "# TYPE nv_inference_request_success counter\nnv_inference_request_success{" in text
    families = [line.split()[2] for line in text.splitlines() if line.startswith("# TYPE")]
    assert len(families) == len(set(families))
    assert not [name for name in families if name.startswith("nv_") and name.endswith("_total")]

    value, of_engine = server.scrape(), {"model": "tensorrt_llm"}
    (stats,) = client.get_inference_statistics("tensorrt_llm").model_stats
    count = stats.inference_stats.success.count
    assert count == value("nv_inference_request_success", **of_engine)
    assert count == value("nv_inference_queue_duration_us_bucket", le="+Inf", **of_engine)
    assert count == value("nv_trt_llm_time_to_first_token_ms_count")
    infer_us = value("nv_inference_compute_infer_duration_us", **of_engine)
    assert stats.inference_stats.compute_infer.ns == pytest.approx(infer_us * 1e3, abs=1e3)
    assert value("nv_inference_queue_duration_us", **of_engine) > 0
    assert 0 < infer_us < value("nv_inference_request_duration_us", **of_engine)
    assert value("nv_inference_request_summary_us", quantile="0.5", **of_engine) > 0
    assert value("nv_trt_llm_inter_token_latency_ms_count") >= 2
    assert value("nv_trt_llm_kv_cache_block_metrics", kv_cache_block_type="tokens_per") == 8
    assert value("trtllm_kv_cache_tokens_per_block") == value("vllm:cache_config_info") * 8
