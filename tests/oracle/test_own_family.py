"""The example's family, which is written from `stoker.layers` alone."""

import runpy
import subprocess
import sys

import pytest

import stoker
from stoker.core.errors import ConfigError, ModelError
from stoker.models import registry
from tests.support.families import kin, save_random_model
from tests.support.oracle import assert_greedy, generate, start_llm

PROMPT = list(range(3, 40))


@pytest.fixture
def oracle(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    return save_random_model(kin("starcoder2", sliding_window=9), tmp_path)


@pytest.fixture
def examples(pytestconfig):
    return pytestconfig.rootpath / "examples"


def test_a_family_registered_by_call(oracle, examples, tmp_path):
    with pytest.raises(ModelError, match=r"'Starcoder2ForCausalLM'.*not supported"):
        start_llm(tmp_path)
    family = runpy.run_path(examples / "starcoder2.py")["Starcoder2"]
    stoker.register_model("Starcoder2ForCausalLM", family)
    with start_llm(tmp_path, page_size=8, max_num_tokens=16) as llm:
        assert_greedy(oracle, PROMPT, generate(llm, [PROMPT], 12)[0])


def test_an_entry_point_serves_other_processes(oracle, examples, tmp_path, monkeypatch):
    package = tmp_path / "site" / "mine-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    points = "[stoker.models]\nStarcoder2ForCausalLM = starcoder2:Starcoder2\n"
    (package / "entry_points.txt").write_text(points)
    monkeypatch.setenv("PYTHONPATH", f"{package.parent}:{examples}", prepend=":")
    flags = ["--model_dir", tmp_path, "--qformat", "int8_wo", "--output_dir", tmp_path / "int8"]
    subprocess.run([sys.executable, "-m", "stoker", "quantize", *flags], check=True)

    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.syspath_prepend(examples)
    with start_llm(tmp_path / "int8") as llm:
        assert_greedy(oracle, PROMPT, generate(llm, [PROMPT], 2)[0])


def test_only_a_family_can_be_registered():
    with pytest.raises(ConfigError, match="subclass of Family"):
        stoker.register_model("MineForCausalLM", dict)
