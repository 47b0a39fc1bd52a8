import json
import os
import subprocess
import sys

import pytest

from tests.support.commands import BRIEF_CALIBRATION, stoker, write_keys
from tests.support.folders import edit_json

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("qformat", ["int4_gptq", "w4a8_awq", "int8_sq", "nvfp4"])
def test_what_is_quantized_on_a_gpu_stays_near_the_original(byte_llama, tmp_path, qformat):
    places = ("--model_dir", byte_llama, "--output_dir", tmp_path)
    stoker("quantize", *places, "--qformat", qformat, *BRIEF_CALIBRATION)
    limits = ("--max_batch_size", 4, "--max_num_tokens", 64, "--kv_cache_max_tokens", 4096)
    stoker("verify", tmp_path, "--reference", byte_llama, "--min_top1", 0.5, *limits)


def test_a_verified_engine_starts_with_an_empty_cache_and_compiles_nothing(byte_llama, tmp_path):
    engine, cache, (private, public) = tmp_path / "engine", tmp_path / "cache", write_keys(tmp_path)
    flags = ("--quantization", "int4_wo", "--max_batch_size", 1, "--max_num_tokens", 16)
    stoker(
        "build", "--model_dir", byte_llama, "--output_dir", engine, "--sign-key", private, *flags
    )

    # Without a C compiler, not even a launcher can be built.
    environment = os.environ | {"TRITON_CACHE_DIR": str(cache), "CC": "false"}
    command = [sys.executable, "-m", "stoker", "generate", engine, "Hi", "--verify-key", public]
    subprocess.run(command, env=environment, check=True)
    stored, used = (
        {x.parent.name for x in y.glob("*/*.cubin")} for y in (engine / "kernels", cache)
    )
    assert used == stored != set()


def test_an_engine_from_another_card_tunes_itself_once(byte_llama, tmp_path):
    engine = tmp_path / "engine"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    flags = ("--max_batch_size", 1, "--max_num_tokens", 16)
    stoker("build", "--model_dir", byte_llama, "--output_dir", engine, *flags)
    manifest = engine / "stoker-engine.json"
    edit_json(manifest, target=json.loads(manifest.read_text())["target"] | {"gpu": "Another"})
    command = [sys.executable, "-m", "stoker", "generate", engine, "Hi", "--max-tokens", "2"]
    logs = [
        subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stderr
        for _ in range(2)
    ]
    assert ["Tuning the engine" in log for log in logs] == [True, False]
    (table,) = tmp_path.glob("cache/stoker/*.json")
    assert all(json.loads(table.read_text())["sites"].values())
