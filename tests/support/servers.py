"""A real `stoker serve` process on a free port."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


class Server:
    verb = "serve"

    def __init__(self, model, *flags, **variables):
        self.headers, self.opener = {}, _direct
        self._folder = tempfile.TemporaryDirectory()
        self._log_path = Path(self._folder.name, "log")
        command = [sys.executable, "-m", "stoker", self.verb, str(model), "--port", "0", *flags]
        # One thread: on a busy machine, several spend their time waiting for each other.
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(command, stderr=log, env=environment)

    def __enter__(self):
        try:
            self.url = wait_for(self._announced_url, seconds=200)
        except BaseException:
            self.__exit__()
            raise
        self.children = psutil.Process(self.process.pid).children()
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log_path.read_text()

    def client(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def anthropic_client(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0)

    def fetch(self, path, body=None, headers=None, method=None):
        """The status, headers and body of a reply, on a connection of its own."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = self.headers if headers is None else headers
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            reply = self.opener.open(request, timeout=60)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.headers, reply.read().decode()

    def metrics(self):
        """Samples by name, or by outcome for the request counter."""
        families = text_string_to_metric_families(self.fetch("/metrics")[2])
        samples = [sample for family in families for sample in family.samples]
        return {sample.labels.get("outcome", sample.name): sample.value for sample in samples}

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"Ready: .* at (https?://\S+)/v1", self.log)
        return found and found[1]


class Router(Server):
    verb = "route"

    def __init__(self, workers, *flags):
        super().__init__(*(f"--worker={each.url}" for each in workers), *flags)

    def workers(self, change=None):
        """By URL."""
        status, _, text = self.fetch("/admin/workers", change, {"x-api-key": "admin"})
        assert status == 200, text
        return {each["url"]: each for each in json.loads(text)["workers"]}
