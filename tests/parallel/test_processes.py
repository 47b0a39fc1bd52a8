"""Real ranks: their tokens, how they start, and how they end."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from stoker import DraftTargetDecodingConfig, NGramDecodingConfig, SamplingParams
from stoker.core.errors import ConfigError, EngineError
from stoker.core.layout import Layout
from stoker.engine.ranks.lanes import Lanes
from stoker.engine.ranks.launchers import Launch, find_launch
from stoker.engine.ranks.messages import BEAT_SECONDS
from stoker.engine.wire import StepShape
from stoker.worker.worker import Worker
from tests.support import families
from tests.support.commands import stoker
from tests.support.oracle import generate, start_llm
from tests.support.ranks import followers_of, has_ended, on_cpu
from tests.support.servers import Server, wait_for

PROMPTS = [random.Random(n).choices(range(128), k=n) for n in (3, 9, 17, 30, 41)]


def test_data_parallel_lanes_give_one_processs_tokens_and_end_together(tmp_path, monkeypatch):
    families.save_random_model(families.CONFIGS["mixtral"], tmp_path)
    params = [SamplingParams(max_tokens=n, temperature=0.8, seed=n) for n in (5, 9, 12, 30)]
    params.append(SamplingParams(max_tokens=6, n=2, use_beam_search=True))
    with start_llm(tmp_path) as llm:
        expected = generate(llm, PROMPTS, params)
    layout = {"tensor_parallel_size": 2, "enable_attention_dp": True, "rank_timeout_seconds": 3}
    drafts = NGramDecodingConfig(max_matching_ngram_size=1)
    with start_llm(tmp_path, max_num_tokens=16, speculative_config=drafts, **layout) as llm:
        assert generate(llm, PROMPTS, params) == expected
        assert generate(llm, PROMPTS[3:4], params[3]) == expected[3:4]  # The other lane is idle.

        seen, step = [], Lanes.step

        def watched_step(lanes):
            deltas = step(lanes)
            seen.append((lanes.shape(), lanes.stats().num_used_pages))
            return deltas

        monkeypatch.setattr(Lanes, "step", watched_step)
        generate(llm, [[1, 2, 3], [4, 5]], 3)  # One in each lane.
        assert seen[0] == (StepShape(num_prompt_rows=2, num_prompt_tokens=5), 2)

        (follower,) = followers_of().values()
        follower.suspend()
        with pytest.raises(EngineError, match="Rank 1 has been silent for 3 s"):
            generate(llm, PROMPTS, 50)
        wait_for(lambda: has_ended(follower))
    assert not any(thread.name == "stoker-ranks" for thread in threading.enumerate())


def test_lanes_keep_a_pipeline_full_of_drafts(tmp_path, free_drafts, monkeypatch):
    """The model drafts for itself, so a draft that fails has met a wrong state."""
    families.save_random_model(families.CONFIGS["mixtral"], tmp_path)
    prompts = [[first, *prompt] for first in range(2) for prompt in PROMPTS]
    params = [SamplingParams(max_tokens=40 - n, temperature=0.8, seed=n) for n in range(10)]
    with start_llm(tmp_path) as llm:
        expected = generate(llm, prompts, params)

    draft_ahead, were_waiting = Worker.draft_ahead, []

    def note(self, plan, earlier):
        were_waiting.append(any(each.wishes for each in earlier))
        return draft_ahead(self, plan, earlier)

    monkeypatch.setattr(Worker, "draft_ahead", note)
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_attention_dp": True}
    drafts = DraftTargetDecodingConfig(speculative_model_dir=tmp_path)
    with start_llm(
        tmp_path, page_size=4, max_num_tokens=32, speculative_config=drafts, **layout
    ) as llm:
        assert generate(llm, prompts, params) == expected
        assert sum(were_waiting) > len(were_waiting) / 2
        assert generate(llm, prompts[3:4], params[3]) == expected[3:4]  # The other lane is idle.
        stats = llm.stats()
    assert stats.total_accepted_tokens == stats.total_drafted_tokens > 100


def test_quantize_build_and_serve_on_four_ranks_until_one_dies(scripted, tmp_path):
    """As TensorRT-LLM's guides do it, with a Triton repository."""
    model, quantized, engine = (tmp_path / name for name in ("model", "fp8", "engine"))
    shape = {"hidden_size": 128, "num_attention_heads": 8, "head_dim": 16, "intermediate_size": 256}
    families.save_calm_model("llama-grouped-queries", model, scripted, **shape)
    repository = tmp_path / "repository"
    for command in (
        f"quantize --model_dir {model} --output_dir {quantized} --qformat fp8 --kv_cache_dtype fp8 "
        "--calib_size 2 --tp_size 4 --device cpu",
        f"build --checkpoint_dir {quantized} --output_dir {engine} --device cpu",
        f"repository init {engine} {repository}",
    ):
        stoker(*command.split())
    assert (engine / "rank3").is_dir()
    with start_llm(quantized) as llm:
        (expected,) = generate(llm, PROMPTS[2:3], 12)

    flags = ["--world_size", "4", "--device", "cpu", "--dtype", "float32", "--max-restarts", "0"]
    ports = ["--grpc-port", "0", "--metrics-port", "0"]
    with Server(f"--model-repository={repository}", *flags, *ports) as server:
        body = {"model": "tensorrt_llm", "prompt": PROMPTS[2], "temperature": 0, "ignore_eos": True}
        reply = server.fetch("/v1/completions", body | {"max_tokens": 12, "return_token_ids": True})
        assert json.loads(reply[2])["choices"][0]["token_ids"] == expected

        processes = psutil.Process(server.process.pid).children(recursive=True)
        sockets = [x for each in processes for x in each.net_connections() if x.status == "LISTEN"]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}

        followers = followers_of(server.process.pid)
        followers[3].suspend()  # So that the request is still open.
        stream = server.client().completions.create
        threading.Timer(0.5, followers[2].kill).start()
        with pytest.raises(Exception, match="Rank 2 was killed"):
            list(stream(model="tensorrt_llm", prompt=PROMPTS[2], max_tokens=50, stream=True))
        assert server.process.wait(20) == 1
        wait_for(lambda: all(map(has_ended, processes)))


def test_a_leader_that_hangs_ends_as_any_rank_would(byte_llama):
    flags = ["--device", "cpu", "--max-restarts", "0", "--served-model-name", "m"]
    with Server(byte_llama, "--pp_size", "2", "--rank_timeout_seconds", "3", *flags) as server:
        (follower,) = followers_of(server.process.pid).values()
        leader = follower.parent()
        time.sleep(3 * BEAT_SECONDS)  # Until it has said that start-up's long patience is over.
        leader.suspend()
        try:
            assert server.fetch("/v1/completions", {"model": "m", "prompt": "Once"})[0] == 503
            assert "The leader does not answer" in server.log
            wait_for(lambda: has_ended(leader) and has_ended(follower))
        finally:
            if not has_ended(leader):
                leader.kill()


def test_a_launchers_processes_drain_together_at_sigterm(byte_llama):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        leader_address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = ["--device", "cpu", "--served-model-name", "m", "--pp-size", "2"]
    flags += ["--leader-address", leader_address]
    leader, other = (Server(byte_llama, *flags, RANK=rank, WORLD_SIZE="2") for rank in "01")
    with contextlib.ExitStack() as stack:
        stack.push(other)
        client = stack.enter_context(stack.enter_context(leader).client())
        ask = {"model": "m", "prompt": "Once", "max_tokens": 100, "stream": True}
        stream = client.completions.create(**ask, extra_body={"ignore_eos": True})
        next(stream)
        for parent in (psutil.Process(each.process.pid) for each in (other, leader)):
            for process in (*parent.children(), parent):
                process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert (leader.process.wait(20), other.process.wait(5)) == (0, 0)
        assert "Traceback" not in leader.log + other.log


TWO_HOSTS = """
set -e
ip link set lo up
unshare --net sleep 200 & other=$!
trap 'kill $other' EXIT
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.02; done
ip link add name first type veth peer name second netns $other
ip address add 10.7.0.1/24 dev first
ip link set first up
there="nsenter --target $other --net"
$there sh -c 'ip link set lo up; ip address add 10.7.0.2/24 dev second; ip link set second up'
export WORLD_SIZE=2 MASTER_ADDR=10.7.0.1
RANK=1 $there "$@" & second=$!
RANK=0 "$@"
wait $second
"""


def test_a_pipeline_spans_two_network_namespaces_as_two_hosts(byte_llama):
    probe = ["unshare", "-rn", "ip", "link", "add", "name", "first", "type", "veth"]
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))) or subprocess.call(probe):
        pytest.skip("needs network namespaces and veth")
    arguments = ["generate", str(byte_llama), "Once", "--device", "cpu", "--temperature", "0"]
    arguments += ["--max-tokens", "12"]
    command = ["unshare", "-rn", "bash", "-c", TWO_HOSTS, "-", sys.executable, "-m", "stoker"]
    hosts = subprocess.Popen(
        [*command, *arguments, "--pp_size", "2"], stdout=subprocess.PIPE, start_new_session=True
    )
    try:
        text = hosts.communicate(timeout=150)[0].decode()
    finally:
        if hosts.returncode is None:
            os.killpg(hosts.pid, signal.SIGKILL)
    assert hosts.returncode == 0
    assert text.strip() and text in stoker(*arguments)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", Launch(range(4))),
        ("SLURM_PROCID=0 SLURM_NTASKS=2", Launch(range(4))),  # A batch script, outside srun.
        (
            "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 MASTER_ADDR=a MASTER_PORT=70",
            Launch(range(3, 4), 1, ("a", 71)),
        ),
        (
            "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 MASTER_ADDR=a",
            Launch(range(2, 4), 0, ("a", 29501)),
        ),
        (
            "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1 "
            "OMPI_COMM_WORLD_LOCAL_SIZE=2",
            Launch(range(2, 4), 2, ("127.0.0.1", 29501)),
        ),
        ("PMI_RANK=1 PMI_SIZE=2", "need --leader-address"),
        ("RANK=0 WORLD_SIZE=3", "cannot share evenly"),
        ("RANK=x WORLD_SIZE=2", "RANK must be a whole number"),
    ],
)
def test_launchers(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    if isinstance(expected, Launch):
        assert find_launch(on_cpu("model"), Layout(4)) == expected
    else:
        with pytest.raises(ConfigError, match=expected):
            find_launch(on_cpu("model"), Layout(4))
