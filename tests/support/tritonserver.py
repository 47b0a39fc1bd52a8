"""Requests for the real tritonclient, and small model repositories."""

import json
import queue
import re
import shutil
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc as grpcclient
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from stoker.core.config import EngineConfig
from stoker.server.repository.folders import Repository
from stoker.server.repository.placeholders import fill_templates, replace_file
from stoker.server.settings import RepositoryOptions
from tests.support.servers import Server
from tests.support.texts import save_successor_weights, word_tokenizer

FINAL = "triton_final_response"
NUM_WORDS = 32
TEMPLATE = Path(__file__).parents[1] / "triton" / "template"

_DTYPES = {str: object, bool: bool, int: np.int32, float: np.float32}


def tensors(module, **values):
    """A value or a flat list becomes a batch of one. An array stays as it is."""
    inputs = []
    for name, value in values.items():
        if not isinstance(value, np.ndarray):
            items = value if isinstance(value, list) else [value]
            value = np.array([items], np.uint64 if "seed" in name else _DTYPES[type(items[0])])
        inputs.append(module.InferInput(name, value.shape, np_to_triton_dtype(value.dtype)))
        inputs[-1].set_data_from_numpy(value)
    return inputs


def text_of(result):
    (text,) = result.as_numpy("text_output")
    return text.decode() if isinstance(text, bytes) else text


def is_final(result):
    return result.get_response().parameters[FINAL].bool_param


class Stream:
    """tritonclient's callback stream, read as a queue."""

    def __init__(self, target, **options):
        self.client = grpcclient.InferenceServerClient(target)
        self._results = queue.SimpleQueue()
        self.client.start_stream(
            lambda result, error: self._results.put(error or result), **options
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.stop_stream(cancel_requests=True)
        self.client.close()

    def send(self, model, request_id="", **values):
        self.client.async_stream_infer(model, tensors(grpcclient, **values), request_id=request_id)

    def next(self):
        result = self._results.get(timeout=60)
        if isinstance(result, Exception):
            raise result
        return result

    def until_final(self):
        results = [self.next()]
        while not is_final(results[-1]):
            results.append(self.next())
        return results

    def ask(self, model, **values):
        self.send(model, **values)
        return self.until_final()


class TritonServer(Server):
    def __init__(self, model, *flags):
        super().__init__(
            model, "--grpc-port", "0", "--metrics-port", "0", "--device", "cpu", *flags
        )

    def __enter__(self):
        super().__enter__()
        self.http_target = self.url.removeprefix("http://")
        self.grpc_target = re.search(r"grpc://([^,]+)", self.log)[1]
        self.metrics_url = re.search(r"http://[^ ,]+/metrics", self.log)[0]
        return self

    def engines(self):
        children = psutil.Process(self.process.pid).children()
        return {child for child in children if "stoker.engine.process" in child.cmdline()}

    def call(self, path, body=None):
        status, _, text = self.fetch(path, body)
        return status, json.loads(text) if text else None

    def generate(self, model, **body):
        status, reply = self.call(f"/v2/models/{model}/generate", body)
        assert status == 200, reply
        return reply

    def scrape(self):
        """A function from a series' name and some of its labels to the sum of what matches."""
        text = self.fetch("/metrics")[2].replace(" counter\n", " untyped\n")  # Or it adds _total.
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

        def value(name, **labels):
            found = [
                s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
            ]
            assert found, (name, labels)
            return sum(found)

        return value


def save_counting_model(folder, stride=1, *, has_tokenizer=True):
    """A model that follows the word `w3` with `w4`, or with a later one, in a circle."""
    folder.mkdir(parents=True, exist_ok=True)
    successors = [(index + stride) % NUM_WORDS for index in range(NUM_WORDS)]
    save_successor_weights(folder, successors, eos_id=None)
    if has_tokenizer:
        save_counting_tokenizer(folder)
    return folder


def save_counting_tokenizer(folder):
    folder.mkdir(parents=True, exist_ok=True)
    word_tokenizer([f"▁w{index}" for index in range(NUM_WORDS)]).save(
        str(folder / "tokenizer.json")
    )
    return folder


def counted(start, count, stride=1):
    return "".join(f" w{(start + step * stride) % NUM_WORDS}" for step in range(1, count + 1))


def parameter(key, value):
    return f'parameters {{ key: "{key}" value: {{ string_value: "{value}" }} }}\n'


def append(path, text):
    path.write_text(path.read_text() + text)


def fill(root, name, values):
    path = root / name / "config.pbtxt"
    replace_file(path, fill_templates(path, values)[path])


def make_repository(folder):
    """The template, filled in as a guide would: an engine's folder, and a tokenizer elsewhere."""
    root = shutil.copytree(TEMPLATE, folder / "repository")
    engine = save_counting_model(folder / "engine", has_tokenizer=False)
    tokenizer = save_counting_tokenizer(folder / "tokenizer")
    for name in ("preprocessing", "postprocessing"):
        fill(root, name, f"tokenizer_dir:{tokenizer}")
    fill(root, "tensorrt_llm", f"engine_dir:{engine},decoupled_mode:True,exclude_input_in_output:1")
    fill(root, "tensorrt_llm_bls", "decoupled_mode:true,accumulate_tokens:true")
    (root / "llmapi" / "1").mkdir()
    (root / "llmapi" / "1" / "model.yaml").write_text(
        f"model: {engine}\ntokenizer: {tokenizer}\nbackend: pytorch\ntensor_parallel_size: 1\n"
        "max_batch_size: 1\nkv_cache_config:\n  max_tokens: 16384\n"
        "triton_config:\n  max_batch_size: 0\n  decoupled: True\n"
    )
    return root


def read_models(root, name="tensorrt_llm"):
    options = RepositoryOptions(folders=[str(root)])
    return Repository(options, EngineConfig(model="unused")).read(name)
