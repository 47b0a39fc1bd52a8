import json
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

from stoker import LLM, SamplingParams
from tests.support.real_layers import real_model

pytestmark = pytest.mark.gpu

PROMPT = "The quick brown fox jumps over the lazy dog. The quick brown"


def test_the_server_streams_the_text_that_a_cpu_gives(tmp_path):
    model = str(real_model("pythia", tmp_path))
    with LLM(model, device="cpu", dtype="float32") as llm:
        wanted = llm.generate(PROMPT, SamplingParams(max_tokens=24)).outputs[0].text
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--dtype", "float32", "--max_batch_size", "64", "--max_num_tokens", "256"]
    command = [sys.executable, "-m", "stoker", "serve", model, "--port", str(port), *flags]
    server = subprocess.Popen([*command, "--device", "cuda"])
    try:
        while not _is_healthy(port):
            assert server.poll() is None
            time.sleep(0.2)
        body = {
            "model": model,
            "prompt": PROMPT,
            "max_tokens": 24,
            "temperature": 0,
            "stream": True,
        }
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request) as response:
            events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    finally:
        server.terminate()
        server.wait()
    text = "".join(event["choices"][0]["text"] for event in events)
    print(repr(text))
    assert text == wanted != ""


def _is_healthy(port):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=1):
            return True
    except OSError:
        return False
