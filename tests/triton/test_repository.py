"""A server with a model repository, controlled by the real tritonclient."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from tritonclient.utils import InferenceServerException

from tests.support.servers import wait_for
from tests.support.texts import word_tokenizer
from tests.support.tritonserver import (
    NUM_WORDS,
    Stream,
    TritonServer,
    append,
    make_repository,
    tensors,
    text_of,
)

ASK = {"question": "w1 w2", "length": 3}
IDS = {"input_ids": [1], "input_lengths": 1, "request_output_len": 2}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = make_repository(tmp_path_factory.mktemp("served"))
    (root / "preprocessing" / "1").mkdir()
    (root / "preprocessing" / "1" / "model.py").write_text(f"open({str(root / 'ran')!r}, 'w')")
    return root


@pytest.fixture(scope="module")
def server(root):
    flags = ("--model-control-mode=explicit", "--load-model=ensemble", "--allow-hooks")
    flags += ("--grpc-keepalive-permit-without-calls=true", "--grpc-max-connection-age=500")
    with TritonServer(f"--model-repository={root}", *flags, "--num-frontends", "2") as server:
        yield server
        assert "Traceback" not in server.log


def states(server):
    rows = server.call("/v2/repository/index", b"")[1]
    return {(row["name"], row.get("version")): row.get("state") for row in rows}


def test_an_ensemble_loads_its_steps_and_has_the_tensors_that_it_declares(server, root):
    assert states(server)["tensorrt_llm", "1"] == "READY"
    assert server.fetch("/v2/models/llmapi/ready")[0] == 400
    reply = server.generate("ensemble", **ASK)
    assert (reply["text_output"], reply["question_length"]) == (" w3 w4 w5", 2)
    assert server.generate("tensorrt_llm", **IDS, min_tokens=1)["output_ids"] == [2, 3]
    for name in ("ensemble", "tensorrt_llm"):
        body = {"model": name, "prompt": "w2", "max_tokens": 3, "temperature": 0}
        assert server.call("/v1/completions", body)[1]["choices"][0]["text"] == " w3 w4 w5"
    assert "model.py is not run" in server.log and not (root / "ran").exists()


def test_what_cannot_be_honoured_is_refused_by_name(server, client):
    status, reply = server.call("/v2/models/ensemble/generate", ASK | {"style": "w9"})
    assert status == 501 and "style" in reply["error"]
    status, reply = server.call("/v2/models/tensorrt_llm/generate", IDS | {"lora_task_id": 0})
    assert status == 400 and "--enable-lora" in reply["error"]
    with pytest.raises(InferenceServerException, match="decoupled transaction policy"):
        client.infer("ensemble", tensors(grpcclient, **ASK))


def test_a_bls_model_accumulates_and_unloads(server, client):
    client.load_model("tensorrt_llm_bls")
    with Stream(server.grpc_target) as stream:
        ask = {"text_input": "w1", "max_tokens": 2, "stream": True, "num_draft_tokens": 0}
        assert list(map(text_of, stream.ask("tensorrt_llm_bls", **ask))) == [" w2", " w2 w3"]
    client.unload_model("tensorrt_llm_bls", unload_dependents=True)
    assert not client.is_model_ready("tensorrt_llm_bls") and client.is_model_ready("ensemble")


def test_steps_with_different_tokenizers_get_a_warning(server, client, root):
    assert "different tokenizers" not in server.log
    (other := root.parent / "other").mkdir()
    word_tokenizer([f"▁x{index}" for index in range(NUM_WORDS)]).save(str(other / "tokenizer.json"))
    for name, source in (("other_post", "postprocessing"), ("mixed", "ensemble")):
        text = (root / source / "config.pbtxt").read_text().replace('"ensemble"', '"mixed"', 1)
        text = text.replace('"postprocessing"', '"other_post"')
        (root / name).mkdir()
        (root / name / "config.pbtxt").write_text(text.replace("/tokenizer", "/other"))
    client.load_model("mixed")
    assert "mixed: Its steps tensorrt_llm and other_post have different tokenizers" in server.log
    client.unload_model("mixed", unload_dependents=True)


def test_a_failed_load_reports_every_broken_step(server, client, root):
    text = (root / "ensemble" / "config.pbtxt").read_text().replace('"ensemble"', '"lost"', 1)
    for step in ("preprocessing", "postprocessing"):
        text = text.replace(f'"{step}"', f'"lost_{step}"')
        config = (root / step / "config.pbtxt").read_text().replace(f'"{step}"', f'"lost_{step}"')
        (root / f"lost_{step}").mkdir()
        (root / f"lost_{step}" / "config.pbtxt").write_text(config.replace("/tokenizer", "/gone"))
    (root / "lost").mkdir()
    (root / "lost" / "config.pbtxt").write_text(text)
    with pytest.raises(InferenceServerException, match="tokenizer_dir cannot be used"):
        client.load_model("lost")
    assert all(f"failed to load 'lost_{x}processing'" in server.log for x in ("pre", "post"))


def test_a_grpc_connection_is_closed_at_its_greatest_age(server):
    states, connectivity = [], grpc.ChannelConnectivity
    with grpc.insecure_channel(server.grpc_target) as channel:
        channel.subscribe(states.append, try_to_connect=True)
        assert wait_for(lambda: connectivity.READY in states and states[-1] is connectivity.IDLE)


def test_names_and_paths_from_the_network_stay_inside(server, client, root):
    outside = shutil.copytree(root / "postprocessing", root.parent / "outside")
    for name in ("../outside", str(outside), ".", ""):
        with pytest.raises(InferenceServerException, match="has no model"):
            client.load_model(name)
    config = server.call("/v2/models/postprocessing/config")[1]
    (root / "postprocessing" / "link").symlink_to(root.parent / "engine")
    for path in (str(root.parent / "engine"), "../../engine", "link", "owner/model"):
        changed = config | {"parameters": {"tokenizer_dir": {"string_value": path}}}
        with pytest.raises(InferenceServerException, match="inside the model repository"):
            client.load_model("postprocessing", config=json.dumps(changed))
    with pytest.raises(InferenceServerException, match=r"'file:1/hooks\.py' is not supported"):
        client.load_model(
            "postprocessing", config=json.dumps(config), files={"file:1/hooks.py": b""}
        )
    with httpclient.InferenceServerClient(server.http_target) as over_http:
        over_http.load_model("postprocessing", config=json.dumps(config | {"max_batch_size": 7}))
        assert over_http.get_model_config("postprocessing")["max_batch_size"] == 7


def test_hooks_change_the_prompt_and_the_text(server, client, root):
    before, after = (root / name / "1" / "hooks.py" for name in ("preprocessing", "postprocessing"))
    after.parent.mkdir()
    after.write_text("import nothing_of_that_name\n")
    with pytest.raises(InferenceServerException, match=r"hooks\.py, line 1: ModuleNotFoundError"):
        client.load_model("postprocessing")
    after.write_text(
        "def postprocess(text, inputs, is_last):\n    return text.upper() + '!' * is_last"
    )
    before.write_text(
        "def preprocess(text, inputs):\n"
        "    if 'style' not in inputs:\n        raise ValueError('Name a style.')\n"
        "    return f\"{text} {inputs['style']}\"\n"
    )
    try:
        client.load_model("preprocessing")
        client.load_model("postprocessing")
        assert server.generate("ensemble", **ASK, style="w7")["text_output"] == " W8 W9 W10!"
        assert server.call("/v2/models/ensemble/generate", ASK) == (400, {"error": "Name a style."})
        assert [card["id"] for card in server.call("/v1/models")[1]["data"]] == ["tensorrt_llm"]
    finally:
        for path in (before, after):
            path.unlink()
            client.load_model(path.parents[1].name)


def test_a_second_model_has_its_own_queue_and_gives_its_memory_back(server, client, root):
    policy = "default_queue_policy { max_queue_size: 1 allow_timeout_override: true }"
    append(root / "llmapi" / "config.pbtxt", f"dynamic_batching {{ {policy} }}")
    others = server.engines()
    client.load_model("llmapi")
    ask = {"text_input": "w1", "sampling_param_max_tokens": 5, "sampling_param_stop": "w4"}
    reply = server.generate("llmapi", **ask)
    assert (reply["text_output"], reply["finish_reason"]) == (" w2 w3 ", "stop")

    (engine,) = server.engines() - others
    path = "/v2/models/llmapi/generate"

    def pending():
        return server.scrape()("nv_inference_pending_request_count", model="llmapi")

    with ThreadPoolExecutor(2) as pool:
        engine.suspend()  # So that its one slot and its queue stay taken.
        try:
            first = pool.submit(server.call, path, ask)
            wait_for(lambda: pending() == 1)
            late = pool.submit(server.call, path, ask | {"timeout": 1})
            wait_for(lambda: pending() == 2)
            status, reply = server.call(path, ask)
            assert status == 503 and "Exceeds maximum queue size" in reply["error"]
            assert server.generate("ensemble", **ASK)["text_output"] == " w3 w4 w5"
            assert server.scrape()("nv_inference_request_failure", model="llmapi") == 1
            client.unload_model("llmapi")
            assert states(server)["llmapi", "1"] == "UNLOADING"
            client.load_model("llmapi")  # While the old engine still has requests to finish.
        finally:
            engine.resume()
        assert first.result()[0] == 200
        assert late.result()[0] == 503 and "timeout expired" in late.result()[1]["error"]
    assert server.scrape()("nv_inference_request_failure", model="llmapi", reason="REJECTED") == 2

    client.unload_model("llmapi")
    wait_for(lambda: states(server)["llmapi", "1"] == "UNAVAILABLE")
    assert server.engines() == others and server.call(path, ask)[0] == 404


def test_polling_follows_the_folder_and_restricted_calls_need_their_key(tmp_path):
    full, root = make_repository(tmp_path), tmp_path / "polled"
    step = shutil.copytree(full / "postprocessing", root / "postprocessing")
    (root / "broken").mkdir()
    flags = ("--model-control-mode=poll", "--repository-poll-secs=0.05", "--exit-on-error=false")
    flags += ("--http-restricted-api=inference:key=a", "--grpc-restricted-protocol=metadata:key=b")
    with TritonServer(f"--model-repository={root}", *flags) as server:
        assert server.fetch("/v2/health/ready")[0] == 400
        assert states(server)["broken", None] == "UNAVAILABLE"
        (root / "broken").rmdir()
        (step / "2").mkdir()
        wait_for(lambda: states(server) == {("postprocessing", "2"): "READY"})
        wait_for(lambda: server.fetch("/v2/health/ready")[0] == 200)
        append(step / "config.pbtxt", "nonsense {")
        wait_for(lambda: "nonsense" in server.log)
        assert states(server)["postprocessing", "2"] == "READY"
        assert server.fetch("/v2/repository/models/postprocessing/unload", b"")[0] == 503

        for path in ("/v2/models/postprocessing/generate", "/v1/completions"):
            assert server.fetch(path, {})[0] == 403
        inputs = tensors(httpclient, SEQUENCE_LENGTH=1)
        with (
            httpclient.InferenceServerClient(server.http_target) as over_http,
            pytest.raises(InferenceServerException, match="missing required input"),
        ):
            over_http.infer("postprocessing", inputs, headers={"Key": "a"})
        with grpcclient.InferenceServerClient(server.grpc_target) as over_grpc:
            with pytest.raises(InferenceServerException, match="restricted"):
                over_grpc.get_server_metadata(headers={"triton-grpc-protocol-key": "a"})
            assert over_grpc.get_server_metadata(headers={"triton-grpc-protocol-key": "b"}).name

        port = server.grpc_target.rpartition(":")[2]
        command = [sys.executable, "-m", "stoker", "serve", f"--model-store={root}", "--port=0"]
        command += ["--allow-metrics=false", f"--grpc-port={port}"]
        second = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert f"Port {port} is already in use" in second.stderr
        server.process.terminate()
        assert server.process.wait(20) == 0 and "Traceback" not in server.log
