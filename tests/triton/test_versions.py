"""New versions take over from old ones while clients stream."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc as grpcclient
from tritonclient.utils import InferenceServerException

from tests.support.servers import wait_for
from tests.support.tritonserver import (
    Stream,
    TritonServer,
    append,
    counted,
    make_repository,
    parameter,
    save_counting_model,
    text_of,
)


@pytest.fixture
def served(tmp_path):
    root = make_repository(tmp_path)
    append(root / "tensorrt_llm" / "config.pbtxt", parameter("gpu_memory_budget", "60%"))
    flags = ("--model-control-mode=explicit", "--load-model=ensemble", "--num-frontends=2")
    with (
        TritonServer(f"--model-repository={root}", *flags) as server,
        grpcclient.InferenceServerClient(server.grpc_target) as client,
    ):
        yield server, client, root
        assert "Traceback" not in server.log


def test_versions_swap_under_32_streaming_clients_and_nothing_is_lost(served):
    server, client, root = served
    folder, is_over, strides = root / "tensorrt_llm", threading.Event(), [[] for _ in range(32)]

    def user(index):
        answers = {counted(index, 12, stride): stride for stride in (1, 2, 3)}
        with Stream(server.grpc_target) as stream:
            while not is_over.wait(0.2):
                results = stream.ask("ensemble", question=f"w{index}", length=12, stream=True)
                strides[index].append(answers["".join(map(text_of, results))])

    def wait_until_all_see(stride):
        counts = list(map(len, strides))
        wait_for(lambda: all(stride in seen[n:] for seen, n in zip(strides, counts, strict=True)))

    def load(version, budget):
        save_counting_model(folder / str(version), version, has_tokenizer=False)
        config = folder / "config.pbtxt"
        kept = config.read_text().partition('parameters { key: "gpu_memory_budget"')[0]
        config.write_text(kept + parameter("gpu_memory_budget", budget))
        if version == 4:
            (folder / "4" / "model.safetensors").write_bytes(b"damaged")
        client.load_model("tensorrt_llm")

    with ThreadPoolExecutor(32) as pool:
        users = [pool.submit(user, index) for index in range(32)]
        try:
            wait_until_all_see(1)
            load(2, "256MiB")
            wait_until_all_see(2)
            assert "do not fit" not in server.log
            load(3, "1.0")
            wait_until_all_see(3)
            assert "do not fit" in server.log
            with pytest.raises(InferenceServerException, match=r"4/model\.safetensors"):
                load(4, "1.0")
            wait_until_all_see(3)
        finally:
            is_over.set()
            for each in users:
                each.result()
    assert all(seen == sorted(seen) for seen in strides)
    assert server.scrape()("nv_inference_request_failure", model="tensorrt_llm") == 0
    assert server.call("/v2/models/tensorrt_llm")[1]["versions"] == ["3"]
    assert len(server.engines()) == 1
