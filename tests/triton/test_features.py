"""A repository's parameters for speculation and LoRA, and the cache of sent adapters."""

import numpy as np
import pytest
from safetensors.numpy import load
from typer.testing import CliRunner

from stoker.cli.main import app
from stoker.core.errors import ModelError
from stoker.core.lora import LoraConfig
from stoker.protocols.triton.lora_tensors import peft_files
from stoker.server.adapters import tasks
from tests.support.tritonserver import (
    NUM_WORDS,
    append,
    fill,
    make_repository,
    parameter,
    read_models,
    save_counting_model,
)


@pytest.fixture
def root(tmp_path):
    return make_repository(tmp_path)


def engine_with(root, **parameters):
    append(
        root / "tensorrt_llm" / "config.pbtxt",
        "".join(map(parameter, parameters, parameters.values())),
    )
    return read_models(root)[0]


def files_for(root, start=0):
    weights = np.arange(start, start + 8 * NUM_WORDS, dtype=np.float16)
    return peft_files(weights, np.array([0, 0, 2]), root.parent / "engine")


def test_a_bls_models_draft_runs_in_its_targets_engine(root):
    small = save_counting_model(root / "small" / "1")
    (root / "small" / "config.pbtxt").write_text('backend: "tensorrtllm"')
    fill(root, "tensorrt_llm_bls", "draft_model_name:small")
    drafting = engine_with(root, max_draft_len=3).replicas[0].speculative_config
    assert (drafting.draft_model, drafting.max_draft_len) == (str(small), 3)
    assert read_models(root, "small")[0].replicas[0].speculative_config is None
    assert read_models(root, "tensorrt_llm_bls")[0].steps[1].name == "tensorrt_llm"


@pytest.mark.parametrize(
    ("parameters", "wanted"),
    [
        ({"decoding_mode": "lookahead", "lookahead_window_size": 7}, {"max_draft_len": 7}),
        ({"decoding_mode": "draft_tokens_external"}, {"mode": "external"}),
        (
            {"decoding_mode": "Medusa", "draft_model_path": "a/b", "medusa_choices": "{0}, {0, 1}"},
            {"mode": "medusa", "draft_model": "a/b", "tree_paths": ((0,), (0, 1))},
        ),
    ],
)
def test_decoding_mode_chooses_a_drafter(root, parameters, wanted):
    drafting = engine_with(root, **parameters).replicas[0].speculative_config
    assert wanted.items() <= vars(drafting).items()


def test_prefetched_adapters_are_known_by_task_id(root):
    (folder := root.parent / "adapters" / "12").mkdir(parents=True)
    for name, data in files_for(root).items():
        (folder / name).write_bytes(data)
    spec = engine_with(root, lora_prefetch_dir=folder.parent, lora_cache_max_adapter_size=8)
    assert (
        spec.task_folders == {"12": str(folder)} and spec.replicas[0].lora_config.max_lora_rank == 8
    )
    folder.rename(folder.with_name("sql"))
    with pytest.raises(ModelError, match="named by task id"):
        read_models(root)


@pytest.mark.parametrize(
    ("flags", "targets"), [("--enable-lora", ()), ("--lora-target-modules=q_proj", ("q_proj",))]
)
def test_init_keeps_the_flags_for_adapters_and_drafts(tmp_path, flags, targets):
    model, root = save_counting_model(tmp_path / "model"), tmp_path / "written"
    arguments = [
        "repository",
        "init",
        str(model),
        str(root),
        flags,
        "--speculative-decoding-mode=ngram",
    ]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    engine = read_models(root)[0].replicas[0]
    assert engine.lora_config == LoraConfig(lora_target_modules=targets)
    assert engine.speculative_config.mode == "ngram"


def test_a_fused_module_is_split_in_three(root):
    tensors = load(files_for(root)["adapter_model.safetensors"])
    firsts = {name.split(".", 6)[6]: int(each[0, 0]) for name, each in tensors.items()}
    assert [firsts[f"{x}_proj.lora_B.weight"] for x in "qkv"] == [64, 128, 192]
    assert {firsts[f"{x}_proj.lora_A.weight"] for x in "qkv"} == {0}


def test_sent_adapters_stay_within_their_bound(root, tmp_path):
    size_bytes = sum(map(len, files_for(root).values()))
    config, cache = LoraConfig(host_cache_bytes=3 * size_bytes), tmp_path / "cache"
    for task in range(8):
        folder = tasks._store(cache / f"t{task}", files_for(root, task), config)
        assert (cache / f"t{task}").resolve() == folder
    assert sum(x.is_symlink() for x in cache.iterdir()) == len(list(cache.glob("*.*"))) == 3
