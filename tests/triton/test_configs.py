"""Reading and writing repositories, with no server."""

import logging
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stoker import ConfigError, ModelError
from stoker.cli.main import app
from stoker.core.config import EngineConfig
from stoker.server.repository.folders import Repository
from stoker.server.repository.pbtxt import read_config
from stoker.server.settings import RepositoryOptions
from tests.support.tritonserver import (
    TEMPLATE,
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


@pytest.fixture
def config(root):
    return root / "tensorrt_llm" / "config.pbtxt"


def stoker(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def notes(spec):
    return "\n".join(note for _, note in spec.notes)


def test_unfilled_placeholders_are_unset(root):
    (spec,) = read_models(root)
    assert spec.signature.max_batch_size > 0 and spec.behaviour.max_beam_width is None
    assert spec.signature.outputs["context_logits"].datatype == "FP32"
    assert spec.text.tokenizer_folder == str(root.parent / "tokenizer")
    assert len(spec.replicas) == 1 and "count makes no difference" in notes(spec)
    assert "no difference here: batching_type" in notes(spec)


def test_parameters_reach_the_engine_in_the_guides_spellings_too(root, config):
    for key, value in {
        "max_tokens_in_paged_kv_cache": 4096,
        "kv_cache_free_gpu_mem_fraction": 0.85,
        "enable_kv_cache_reuse": "False",
        "batch_scheduler_policy": "GUARANTEED_NO_EVICT",
        "max_queue_size": 256,
        "max_queue_delay_microseconds": 100000,
        "default_timeout_microseconds": 5000000,
        "max_attention_window_size": 2560,
        "gpu_memory_budget": "1.5 GiB",
        "enable_kv_cache_resue": "true",
    }.items():
        append(config, parameter(key, value))
    (spec,) = read_models(root)
    (engine,), cache = spec.replicas, spec.replicas[0].kv_cache_config
    assert (cache.max_tokens, cache.free_gpu_memory_fraction) == (4096, 0.85)
    assert not cache.enable_block_reuse
    assert engine.scheduler_config.capacity_scheduler_policy == "guaranteed_no_evict"
    assert engine.kv_cache_config.max_attention_window == (2560,)
    assert engine.max_memory_bytes == 3 * 2**29
    assert (spec.queue.max_size, spec.queue.timeout_seconds) == (256, 5)
    assert spec.batching.delay_seconds == 0.1
    assert "Did you mean enable_kv_cache_reuse?" in notes(spec)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("  ", "\u00a0\u00a0").encode(),
        lambda text: text.replace("parameters {", "parameters: {").replace('"', "'").encode(),
    ],
    ids=["windows", "utf-16", "from a web page", "another style"],
)
def test_a_config_reads_the_same_however_it_was_saved(config, save):
    expected = read_config(config)
    config.write_bytes(save(config.read_text()))
    assert read_config(config) == expected


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("max_bach_size: 3", r"config\.pbtxt, line \d+, 'max_bach_size: 3'.*no field named"),
        ("platform: \u201cx\u201d", "curly quotes"),
        ("batch_input { }", "batch_input is not supported"),
        (parameter("decoding_mode", "medusa"), "medusa needs the draft's weights"),
        (parameter("gpu_device_ids", "0,1;2"), "as many GPUs for each replica"),
        (parameter("max_queue_size", "many"), "max_queue_size must be a whole number, not 'many'"),
        (parameter("gpu_memory_budget", "24"), "a size such as 24GiB"),
        ("version_policy { specific { versions: [3] } }", r"asks for \[3\]"),
        ('input { name: "image" data_type: TYPE_UINT8 dims: [-1] }', "required input 'image'"),
        ('input { name: "end_id" data_type: TYPE_STRING dims: [1] }', "'end_id' cannot be"),
    ],
)
def test_a_config_that_cannot_be_served_says_why(root, config, addition, message):
    append(config, addition)
    with pytest.raises(ModelError, match=message):
        read_models(root)


def test_model_yaml_takes_trtllm_serves_idle_keys(root):
    append(root / "llmapi/1/model.yaml", "stream_interval: 10\nmoe_config:\n  backend: CUTLASS\n")
    (spec,) = read_models(root, "llmapi")
    assert "moe_config" in notes(spec) and "stream_interval" in notes(spec)


def test_model_yaml_reads_the_same_with_tabs_and_quoted_numbers(root):
    path, expected = root / "llmapi" / "1" / "model.yaml", read_models(root, "llmapi")
    text = path.read_text().replace("16384", '"16384"').replace("True", "'true'")
    path.write_text(text.replace("  ", "\t").replace(": ", ":\u00a0"), encoding="utf-8-sig")
    assert read_models(root, "llmapi") == expected
    assert expected[0].replicas[0].kv_cache_config.max_tokens == 16384


@pytest.mark.parametrize(
    ("model", "name"), [("tensorrt_llm", "model.yaml"), ("preprocessing", "hooks.py")]
)
def test_a_version_that_lacks_an_earlier_ones_file_is_warned_of(root, model, name):
    def warnings():
        options = RepositoryOptions(folders=[str(root)], allows_hooks=True)
        (spec,) = Repository(options, EngineConfig(model="unused")).read(model)
        return [x for level, x in spec.notes if level == logging.WARNING and f"no {name}" in x]

    for version in ("1", "2", "10"):
        (root / model / version).mkdir(exist_ok=True)
    assert not warnings()
    (root / model / "1" / name).touch()
    (warning,) = warnings()
    assert str(root / model / "1" / name) in warning
    (root / model / "10" / name).touch()
    assert not warnings()


def test_an_older_postprocessing_may_pass_logprobs_through(root):
    declared = '{{ name: "{}" data_type: TYPE_FP32 dims: -1 }}'.format
    append(root / "postprocessing" / "config.pbtxt", f"input {declared('CUM_LOG_PROBS')}")
    ensemble = root / "ensemble" / "config.pbtxt"
    last_map = 'output_map { key: "OUTPUT"'
    passed = f'output_map {{ key: "OUT_CUM_LOG_PROBS" value: "score" }} {last_map}'
    ensemble.write_text(
        ensemble.read_text().replace(last_map, passed) + f"output {declared('score')}"
    )
    assert read_models(root, "postprocessing")[0].signature.inputs["CUM_LOG_PROBS"].is_optional
    assert read_models(root, "ensemble")[0].signature.outputs["score"].role == "cum_log_probs"


def test_other_kinds_of_model_are_refused(root):
    fill(root, "tensorrt_llm_bls", "draft_model_name:small")
    append(root / "llmapi" / "1" / "model.yaml", "context_parallel_size: 2\n")
    append(root / "ensemble" / "config.pbtxt", 'input { name: "x" data_type: TYPE_BOOL dims: 1 }')
    (root / "postprocessing" / "1").mkdir()
    (root / "postprocessing" / "1" / "hooks.py").write_text("")
    (root / "resnet").mkdir()
    (root / "resnet" / "config.pbtxt").write_text('backend: "onnxruntime"')
    for name, message in {
        "tensorrt_llm_bls": "has no model 'small'",
        "llmapi": "'context_parallel_size': 2 is not supported",
        "ensemble": "'x' is mapped to no step",
        "postprocessing": "--allow-hooks",
        "resnet": "'onnxruntime'",
    }.items():
        with pytest.raises(ModelError, match=message):
            read_models(root, name)


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", [10]),
        ("version_policy { latest { num_versions: 2 } }", [2, 10]),
        ("version_policy { all { } }", [1, 2, 10]),
        ("version_policy { specific { versions: [2, 1] } }", [1, 2]),
    ],
)
def test_version_policies(root, config, policy, versions):
    for name in ("1", "2", "10", "011", "old"):
        (config.parent / name).mkdir()
    append(config, policy)
    assert [spec.version for spec in read_models(root)] == versions


def test_nvidias_engines_get_the_command_to_run_unless_another_model_is_named(root, config):
    version = config.parent / "1"
    version.mkdir()
    (version / "config.json").write_text("{}")
    (version / "rank0.engine").write_bytes(b"\0")
    assert read_models(root)[0].replicas[0].model == str(root.parent / "engine")
    config.write_text((TEMPLATE / "tensorrt_llm" / "config.pbtxt").read_text())
    for _ in range(2):
        with pytest.raises(ModelError, match=r"rank0\.engine .* stoker build --checkpoint-dir"):
            read_models(root)
        config.write_text(config.read_text().replace("${engine_dir}", str(version)))


def test_only_the_operator_decides_what_is_trusted(root):
    signed_only = EngineConfig(model="unused", verify_key="key.pub")
    with pytest.raises(ModelError, match="no signature to verify"):
        Repository(RepositoryOptions(folders=[str(root)]), signed_only).read("tensorrt_llm")
    append(root / "llmapi" / "1" / "model.yaml", "trust_engine: true\n")
    with pytest.raises(ModelError, match="only the server's flag"):
        read_models(root, "llmapi")


def test_fill_takes_fill_templates_arguments(tmp_path):
    path = tmp_path / "config.pbtxt"
    path.write_text('a: ${max_queue_size} b: "${dir}" c: ${left} d: $size\n')
    done = stoker("repository", "fill", path, r'dir:C:\\my "x"\,y,size:8')
    assert done.stdout == 'a: 0 b: "C:\\\\my \\"x\\",y" c: ${left} d: 8\n'
    assert stoker("repository", "fill", "--in_place", path, "left:1").stdout == ""
    assert "c: 1" in path.read_text()
    for substitutions, message in (("left:2", "no placeholder 'left'"), ("dir", "not NAME:VALUE")):
        with pytest.raises(ConfigError, match=message):
            stoker("repository", "fill", path, substitutions)


def test_the_command_in_the_error_fills_in_a_whole_repository(tmp_path):
    root = shutil.copytree(Path(__file__).with_name("template"), tmp_path / "my models")
    model, untouched = save_counting_model(tmp_path / "model"), root / "llmapi" / "config.pbtxt"
    written = untouched.stat().st_mtime_ns
    with pytest.raises(ModelError, match="tokenizer_dir is not filled in") as caught:
        read_models(root, "preprocessing")
    *command, pairs = shlex.split(str(caught.value).partition("Run: stoker ")[2])
    stoker(*command, pairs.replace("MODEL", str(model)))
    kinds = ["preprocessing", "engine", "postprocessing"]
    names = ["preprocessing", "tensorrt_llm", "postprocessing"]
    assert [read_models(root, name)[0].kind for name in names] == kinds
    assert untouched.stat().st_mtime_ns == written


def test_init_writes_a_repository_that_keeps_the_engines_flags(tmp_path):
    model, root = save_counting_model(tmp_path / 'a "model" é'), tmp_path / "new"
    flags = ("--max_batch_size", 3, "--scheduler-policy", "guaranteed_no_evict", "--no-decoupled")
    stoker("repository", "init", model, root, *flags)
    specs = {folder.name: read_models(root, folder.name)[0] for folder in root.iterdir()}
    (engine,) = specs["tensorrt_llm"].replicas
    assert (engine.model, engine.max_batch_size) == (str(model), 3)
    assert engine.scheduler_config.capacity_scheduler_policy == "guaranteed_no_evict"
    assert specs["tensorrt_llm"].behaviour.allows_infer and len(specs) == 5
    assert not any(spec.notes for spec in specs.values())
    with pytest.raises(ConfigError, match="exists already"):
        stoker("repository", "init", model, root)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "either a MODEL or --model-repository"),
        (("m", "--load-model", "x"), "--load-model needs --model-repository"),
        (("--model-repository=r", "--load-model=x"), "needs --model-control-mode explicit"),
        (("m", "--trace-config=triton,file=t"), "Use --otlp-traces-endpoint"),
        (("m", "--allow-grpc=maybe"), "--allow-grpc must be true or false"),
        (("m", "--grpc-port=0", "--grpc-use-ssl=1"), "needs --grpc-server-cert"),
        (("m", "--http-restricted-api=infer:key=secret"), "^(?!.*secret).*inference"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        stoker("serve", *flags)
