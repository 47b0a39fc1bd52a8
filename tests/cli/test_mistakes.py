"""What a newcomer gets wrong, and what they are told."""

import re
import sys

import pytest

from stoker.core.errors import StokerError
from tests.support.commands import stoker


@pytest.mark.parametrize(
    ("file", "advice"),
    [
        ("adapter_config.json", "--lora NAME="),
        ("ensemble/config.pbtxt", "--model-repository"),
        ("model.Q4.gguf", "does not read GGUF"),
    ],
)
def test_a_folder_that_is_no_model_is_recognised(file, advice, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    with pytest.raises(StokerError, match=advice):
        stoker("chat", tmp_path)


@pytest.mark.parametrize(
    ("module", "extra", "line"),
    [
        ("transformers", "verify", "verify MODEL"),
        ("datasets", "datasets", "quantize MODEL --qformat fp8 --calib-dataset wikitext"),
        ("cryptography.exceptions", "signing", "build MODEL --sign-key key.pem"),
        ("fsspec.core", "cloud", "generate s3://bucket/model Hi"),
        ("tritonclient", "tritonserver", "repository init MODEL repository"),
    ],
)
def test_a_missing_extra_is_named(module, extra, line, byte_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(StokerError, match=re.escape(f"pip install '.[{extra}]'")):
        stoker(*line.replace("MODEL", str(byte_llama)).split())


def test_a_mode_that_needs_a_draft_model_says_so():
    with pytest.raises(StokerError, match="eagle needs a --draft-model"):
        stoker("chat", "a/b", "--speculative-decoding-mode", "eagle")


def test_a_port_that_another_flag_has_by_default_is_named(tmp_path):
    with pytest.raises(StokerError, match="--port and --grpc-port are both 8001"):
        stoker("serve", "--model-repository", tmp_path, "--port", 8001)
