"""Replicas, budgets and GPU series, on a machine whose NVML is made up."""

from types import SimpleNamespace

import pynvml
import pytest

from stoker import LLM, ConfigError
from stoker.server import gpus
from stoker.server.metrics.devices import DeviceMetrics
from stoker.server.models.budgets import Budgets, gpu_of
from stoker.server.settings import MetricsOptions
from tests.support.tritonserver import append, make_repository, parameter, read_models

GIB = 2**30


@pytest.fixture
def used(monkeypatch):
    """The bytes in use on each of three cards of 80 GiB."""
    used = [0, 0, 0]

    def unsupported(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    for name, answer in {
        "Init": lambda: None,
        "DeviceGetCount": lambda: len(used),
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetUUID": lambda handle: f"GPU-{handle}abc",
        "DeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=80 * GIB, used=used[handle]),
        "DeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=75),
        "DeviceGetPowerUsage": lambda handle: 350_500,
        "DeviceGetEnforcedPowerLimit": lambda handle: 700_000,
        "DeviceGetTotalEnergyConsumption": unsupported,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus.visible_gpus.cache_clear()
    yield used
    gpus.visible_gpus.cache_clear()


@pytest.fixture
def root(tmp_path):
    return make_repository(tmp_path)


@pytest.mark.parametrize(
    ("addition", "devices"),
    [
        ("", ["auto"]),
        ("instance_group { count: 4 gpus: [2, 7] }", ["cuda:0", "cuda:2"]),
        ("instance_group { kind: KIND_GPU }", ["cuda:0", "cuda:1", "cuda:2"]),
        (parameter("gpu_device_ids", "1;2"), ["cuda:1", "cuda:2"]),
    ],
)
def test_each_listed_gpu_gets_one_replica(used, root, addition, devices):
    append(root / "tensorrt_llm" / "config.pbtxt", addition)
    assert [replica.device for replica in read_models(root)[0].replicas] == devices


def test_commas_give_a_replica_several_ranks(used, root):
    append(root / "tensorrt_llm" / "config.pbtxt", parameter("gpu_device_ids", "0,1;2,3"))
    replicas = read_models(root)[0].replicas
    assert [(x.layout().tp_size, x.gpu_device_ids) for x in replicas] == [(2, (0, 1)), (2, (2, 3))]
    assert [gpu_of(each) for each in replicas] == [0, 2]


def test_models_that_load_together_share_a_gpu(used, root):
    specs = [*read_models(root), *read_models(root, "llmapi")]
    budgets, used[0] = Budgets(), 10 * GIB
    budgets.share_out(specs[:1])
    assert budgets.apply(specs[0].name, specs[0].replicas[0]).max_memory_bytes is None
    budgets.share_out(specs)
    shares = [budgets.apply(spec.name, spec.replicas[0]).max_memory_bytes for spec in specs]
    assert all(34 * GIB < share < 35 * GIB for share in shares)


def test_a_new_version_loads_beside_the_old_only_if_its_budget_is_free(used, root):
    append(root / "tensorrt_llm" / "config.pbtxt", parameter("gpu_memory_budget", "0.4"))
    (spec,) = read_models(root)
    coming = [(spec, spec.replicas[0])]
    assert spec.replicas[0].max_memory_bytes == 32 * GIB
    used[0] = 33 * GIB
    assert Budgets().fits(coming, [], [])
    used[0] = 50 * GIB
    assert not Budgets().fits(coming, [], [])


def test_gpu_series_cover_the_visible_cards(used, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,GPU-0")
    text = DeviceMetrics(MetricsOptions()).render().decode()
    assert 'nv_gpu_utilization{gpu_uuid="GPU-2abc"} 0.75' in text
    assert 'nv_gpu_power_usage{gpu_uuid="GPU-0abc"} 350.5' in text
    assert "GPU-1" not in text and "nv_energy_consumption" not in text


def test_an_engine_keeps_within_its_budget(root):
    options = {"model": root.parent / "engine", "skip_tokenizer_init": True, "device": "cpu"}
    with LLM(**options, max_memory_bytes=2**24) as llm:
        info = llm.info
    assert 0.99 * 2**24 < info.weight_bytes + info.workspace_bytes + info.kv_cache_bytes <= 2**24
    with pytest.raises(ConfigError, match="memory budget"):
        LLM(**options, max_memory_bytes=1000)
