"""Several front ends, clients that leave, and every way in which a server can end."""

import contextlib
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import psutil
import pytest

from tests.support.servers import Server, wait_for
from tests.support.texts import save_foxes_model

# The client marks completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

FLAGS = ("--served-model-name", "foxes", "--num-frontends", "2", "--device", "cpu")
RED = {"model": "foxes", "prompt": "red", "temperature": 0}
ASK_RED = [{"role": "user", "content": "red"}]
ENDLESS = RED | {"max_tokens": 16000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def foxes(tmp_path_factory):
    return save_foxes_model(tmp_path_factory.mktemp("foxes"))


@pytest.fixture(scope="module")
def server(foxes):
    with Server(foxes, *FLAGS) as server:
        yield server


def run_serve(*arguments):
    command = [sys.executable, "-m", "stoker", "serve", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def child_running(server, module):
    (child,) = (child for child in server.children if module in child.cmdline())
    return child


def test_leading_spaces_on_every_route(server):
    chat = {"model": "foxes", "messages": ASK_RED, "temperature": 0}
    with server.client() as client:
        assert client.completions.create(**RED).choices[0].text == " foxes run"
        chunks = client.completions.create(**RED, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == " foxes run"
        assert client.chat.completions.create(**chat).choices[0].message.content == " foxes run"
        chunks = client.chat.completions.create(**chat, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == " foxes run"
        assert client.responses.create(model="foxes", input="red").output_text == " foxes run"
    with server.anthropic_client() as client:
        reply = client.messages.create(model="foxes", messages=ASK_RED, max_tokens=9)
        assert reply.content[0].text == " foxes run"


def test_every_front_end_answers_and_counts_once(server):
    frontends = [
        psutil.Process(server.process.pid),
        child_running(server, "stoker.server.frontend"),
    ]
    before = server.metrics()["stop"]
    for resting in frontends:
        resting.suspend()  # So that the other must take every connection.
        try:
            with ThreadPoolExecutor(5) as pool:
                replies = list(pool.map(lambda _: server.fetch("/v1/completions", RED), range(5)))
            assert all('"text":" foxes run"' in body for _, _, body in replies)
            counted = server.metrics()["stop"]
        finally:
            resting.resume()
    assert counted == before + 10


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_the_engine_imports_torch(server):
    def has_torch(process):
        return any("libtorch" in region.path for region in process.memory_maps())

    processes = [psutil.Process(server.process.pid), *server.children]
    assert list(filter(has_torch, processes)) == [child_running(server, "stoker.engine.process")]


def test_a_client_that_leaves_cancels_its_request(server):
    before = server.metrics()
    with server.client() as client:
        with client.completions.create(**ENDLESS, stream=True) as stream:
            next(stream)
            wait_for(lambda: server.metrics()["vllm:num_requests_running"] == 1)
        with pytest.raises(openai.APITimeoutError):
            client.completions.create(**ENDLESS, timeout=0.3)
    wait_for(lambda: server.metrics()["cancelled"] == before["cancelled"] + 2)
    wait_for(lambda: server.metrics()["vllm:num_requests_running"] == 0)
    assert server.metrics()["length"] == before["length"]


def test_requests_wait_for_the_model_and_then_sigterm_lets_open_ones_finish(foxes):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Server(foxes, *FLAGS, "--port", str(port))
    server.url = f"http://127.0.0.1:{port}"
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        stack.push(server)
        server.children = wait_for(psutil.Process(server.process.pid).children)
        wait_for(lambda: "stoker.engine.process" in server.children[0].cmdline())
        server.children[0].suspend()
        try:
            assert server.fetch("/health")[0] == 503
            early = pool.submit(server.fetch, "/v1/completions", RED)
        finally:
            server.children[0].resume()
        assert early.result()[0] == 200

        client = stack.enter_context(server.__enter__().client())
        stream = client.completions.create(**ENDLESS | {"max_tokens": 300}, stream=True)
        next(stream)
        for process in (*server.children, server.process):  # As systemd does.
            process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(10) == 0
        assert all(map(is_gone, server.children))
        assert "Traceback" not in server.log


@pytest.mark.parametrize(("victim", "status"), [("engine", 1), ("supervisor", 0)])
def test_open_requests_get_an_error_on_engine_death_and_ctrl_c(foxes, victim, status):
    with (
        Server(foxes, *FLAGS, "--max-restarts", "0") as server,
        server.client() as client,
        server.anthropic_client() as anthropic_client,
    ):
        prompts = ("red", "red", "red", ["red", "red"])
        streams = [
            client.completions.create(**ENDLESS | {"prompt": p}, stream=True) for p in prompts
        ]
        endless = {"model": "foxes", "stream": True, "extra_body": {"ignore_eos": True}}
        response = client.responses.create(**endless, input="red")
        messages = anthropic_client.messages.create(**endless, messages=ASK_RED, max_tokens=16000)
        if victim == "engine":
            child_running(server, "stoker.engine.process").kill()
        else:
            server.process.send_signal(signal.SIGINT)
        for stream in streams:
            with pytest.raises(openai.APIError, match=r"was killed|shutting down"):
                list(stream)
        assert list(response)[-1].type == "response.failed"
        with pytest.raises(anthropic.APIError, match=r"was killed|shutting down"):
            list(messages)
        assert server.process.wait(10) == status
        assert all(map(is_gone, server.children))
        assert ("engine's process was killed" in server.log) == (victim == "engine")
        assert "Traceback" not in server.log


def test_children_exit_when_the_supervisor_is_killed(server):
    server.process.kill()
    assert wait_for(lambda: all(map(is_gone, server.children)))


def test_a_port_in_use_is_reported_before_the_model_is_read():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run_serve("./no-such-model", "--port", port)
    assert done.returncode == 1
    assert done.stderr.startswith(f"stoker: error: Port {port} is already in use.")


def test_a_model_that_cannot_load_gets_one_message(tmp_path):
    (save_foxes_model(tmp_path) / "model.safetensors").write_bytes(b"damaged")
    done = run_serve(tmp_path, "--port", 0, *FLAGS)
    assert done.returncode == 1
    assert done.stderr.count("error:") == 1
    assert "model.safetensors" in done.stderr
    assert "Traceback" not in done.stderr
