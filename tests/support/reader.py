"""Does what a page of the manual says, in the working directory, and in this process if it can.

A server gets processes of its own only when a later example calls it. Otherwise its engine starts
here and answers one prompt. Ports 8000 to 8002 stand for free ones, and a GPU for the CPU.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from typer.testing import CliRunner

from stoker import SamplingParams
from stoker.cli.main import app
from stoker.cli.options import open_llm
from stoker.server import supervisor
from stoker.server.listener import tls_context
from stoker.server.repository.folders import Repository
from tests.support.manual import ROOT, expand
from tests.support.servers import wait_for

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What a page may take for granted. It also stands for any line that is a beginning of it.
USUAL_SERVER = f"serve {SMOLLM} --grpc-port 8001 --metrics-port 8002 --profile-dir traces".split()

# Put last, so that they win.
_BRIEFLY = {
    "bench": "--num-requests 2 --warmup 0",
    "quantize": "--calib-size 4 --calib-max-seq-length 64",
    "convert": "--calib-size 4 --calib-max-seq-length 64",
    "batch": "--max-tokens 8",
    "chat": "--max-tokens 8",
}
_CALLS_A_SERVER = re.compile(r"\bcurl |bench serve|base_url=")


class Servers:
    """The processes of some `stoker serve` and `stoker route` lines."""

    def __init__(self, lines):
        with contextlib.ExitStack() as stack:
            bound = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
            self._ports = [each.getsockname()[1] for each in bound]
        self._stack = contextlib.ExitStack()
        try:
            for process, log in [self._start(*line) for line in lines]:
                wait_for(lambda p=process, log=log: self._is_ready(p, log), seconds=200)
        except BaseException:
            self.close()
            raise

    def localized(self, text):
        text = re.sub(r"host3:8000", f"127.0.0.1:{self._ports[3]}", text)
        text = re.sub(r"\b800([012])\b", lambda port: str(self._ports[int(port[1])]), text)
        return re.sub(r"cuda:\d", "cpu", text)

    def close(self):
        self._stack.close()

    def _start(self, arguments, variables):
        defaults = {"STOKER_PORT": "8000"}
        if "--model-repository" in arguments:
            defaults |= {"STOKER_GRPC_PORT": "8001", "STOKER_METRICS_PORT": "8002"}
        variables = {name: self.localized(port) for name, port in defaults.items()} | variables
        log = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "log")
        command = [sys.executable, "-m", "stoker", *map(self.localized, arguments)]
        with log.open("wb") as file:
            environment = os.environ | variables | {"OMP_NUM_THREADS": "1"}
            process = subprocess.Popen(command, stderr=file, env=environment)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process, log

    @staticmethod
    def _is_ready(process, log):
        assert process.poll() is None, log.read_text()
        return "Ready: " in log.read_text()


class Reader:
    def __init__(self, usual_server):
        self._usual_server = usual_server
        self._exported = {}
        self._unstarted = []  # Servers that no example has called yet.
        self._is_in_background = False
        self._own = None

    def python(self, text):
        exec(compile(self._localized(text), "an example", "exec"), {"MODEL": "MODEL"})

    def shell(self, command):
        """What it prints."""
        if command.startswith("scripts/serve"):  # All but its set-up.
            command = re.search(r"stoker serve \S+", (ROOT / "scripts/serve").read_text())[0]
        if command.startswith("stoker bench "):  # A word is several of the stand-in's tokens.
            command = re.sub(r"-len (\d+)", lambda n: f"-len {int(n[1]) // 16}", command)
        command = self._localized(command)
        if not re.match(r"export |(\w+=(\"[^\"]*\"|\S*) )*stoker ", command):
            script = 'curl() { command curl -sS --noproxy "*" --fail-with-body "$@"; }; ' + command
            done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True)
            assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
            return done.stdout
        words, variables = expand(command)
        if not words:
            self._exported |= variables
        elif words[1] in ("serve", "route"):
            if not self._is_in_background:
                self.stop_servers()
            self._unstarted.append((words[1:], self._exported | variables))
            self._is_in_background = command.endswith("&")
        else:
            return _stoker(words[1:] + _BRIEFLY.get(words[1], "").split(), variables)
        return ""

    def stop_servers(self):
        if self._own:
            self._own.close()
        lines, self._unstarted, self._own = self._unstarted, [], None
        with (
            patch.object(supervisor, "serve_model", _try_model),
            patch.object(supervisor, "serve_repository", _try_repository),
        ):
            for arguments, variables in lines:
                _stoker(arguments, variables)

    def _localized(self, text):
        if not _CALLS_A_SERVER.search(text):
            return text
        lines, self._unstarted = self._unstarted, []
        if any(words != USUAL_SERVER[: len(words)] or variables for words, variables in lines):
            self._own = Servers(lines)
        if "bench serve" in text and "://" not in text:
            text += " http://127.0.0.1:8000"
        return (self._own or self._usual_server).localized(text)


def _stoker(arguments, variables):
    result = CliRunner().invoke(app, arguments, "Hello\n", variables, catch_exceptions=False)
    assert result.exit_code == 0, f"{arguments}\n{result.output}"
    return result.stdout


def _try_model(config, options, served_model_name=None, **text):
    if options.http_tls:
        tls_context(options.http_tls)
    with open_llm(config, **text) as llm:
        params = SamplingParams(max_tokens=2, ignore_eos=True)
        assert len(llm.generate([1, 2], params, use_tqdm=False).outputs[0].token_ids) == 2


def _try_repository(defaults, options, repository):
    source = Repository(repository, defaults)
    specs = [spec for name in source.names() for spec in source.read(name)]
    (config,) = [config for spec in specs for config in spec.replicas]
    _try_model(config, options)
