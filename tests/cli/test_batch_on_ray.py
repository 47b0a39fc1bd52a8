"""A real Ray cluster of three nodes on this machine, one of which is lost."""

import json

import psutil
import pytest

from tests.support.commands import start_batch
from tests.support.scripted import ENDLESS, PLAIN
from tests.support.servers import wait_for


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Loopback only.
    pytest.importorskip("ray.data", reason="needs the `ray` extra")
    from ray.cluster_utils import Cluster

    # That process asks clouds' metadata servers where it is, even with usage reports off.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    small = {"object_store_memory": 2**27, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **small})
    try:
        yield cluster, [cluster.add_node(num_cpus=1, **small) for _ in range(2)]
    finally:
        cluster.shutdown()


def engines_on(node):
    (raylet,) = node.all_processes["raylet"]
    children = psutil.Process(raylet.process.pid).children(recursive=True)
    return [x for x in children if x.is_running() and "stoker.engine.process" in x.cmdline()]


def test_every_row_comes_once_after_a_node_and_an_engine_are_killed(cluster, scripted, tmp_path):
    (cluster, nodes), source, output = cluster, tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    prompts = [f"{index} {ENDLESS if index % 2 else PLAIN}" for index in range(600)]
    source.write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts) + "{oops\n")
    flags = ("--ray", cluster.address, "--max-tokens", 40, "--max-batch-size", 2)
    with start_batch(scripted, source, output, *flags) as batch:
        try:
            wait_for(lambda: batch.poll() or (output.exists() and output.stat().st_size), 200)
            assert batch.poll() is None, batch.stderr.read()
            (lost,), (restarted,) = (wait_for(lambda x=x: engines_on(x), 100) for x in nodes)
            cluster.remove_node(nodes[0], allow_graceful=False)
            restarted.kill()
            assert output.read_bytes().count(b"\n") < len(prompts)
            _, log = batch.communicate(timeout=250)
        finally:
            batch.kill()
    assert batch.returncode == 0, log
    *results, broken = map(json.loads, output.read_text().splitlines())
    assert [each["input"]["prompt"] for each in results] == prompts and broken["error"]
    assert [each["text"] for each in results] == ["Hello there, Zürich", " on and" * 20] * 300
    wait_for(lambda: not lost.is_running() or lost.status() == psutil.STATUS_ZOMBIE)
