import pytest
import torch

from stoker.core.config import QUANTIZATIONS, EngineConfig
from stoker.core.errors import ConfigError
from stoker.core.schemes import Scheme
from stoker.ops.kv_cache import CACHE_DTYPES, from_cache, stored_width, to_cache
from stoker.ops.numbers import NUMBERS, real_weights, round_matrix
from stoker.ops.packed import PackedMatrix
from stoker.worker.startup import load_worker
from tests.support.commands import error, logits_of
from tests.support.folders import edit_json
from tests.support.packed import PACKED_SCHEMES, random_matrix

FP4 = NUMBERS["nvfp4"]


def test_fp4_codes_are_those_of_the_standard():
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert FP4.decode(torch.arange(16, dtype=torch.uint8)).tolist() == sizes + [-x for x in sizes]


def test_fp4_rounds_ties_to_even_and_saturates():
    x = torch.tensor([0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 2.51, 3.5, 5, 5.01, -1e9])
    assert FP4.decode(FP4.encode(x)).tolist() == [0, 0.5, 1, 1, 2, 2, 3, 4, 4, 6, -6]


@pytest.mark.parametrize("name", PACKED_SCHEMES)
def test_packing_loses_nothing_and_zeros_stay_finite(name):
    scheme = PACKED_SCHEMES[name]
    matrix = random_matrix(6, 208, scheme, "cpu")  # The last group and the last chunk are short.
    packed = PackedMatrix.pack(matrix)
    assert torch.equal(real_weights(packed.unpack()), real_weights(matrix))
    assert packed.codes.nbytes == 6 * (208 if scheme.bits == 8 else 128)
    assert not real_weights(round_matrix(torch.zeros(2, 64), scheme, torch.float16)).any()


@pytest.mark.parametrize(
    ("width", "group_size"), [(256, 128), (960, 64), (96, 32), (80, 0), (100, 0)]
)
def test_groups_shrink_until_they_divide_the_width(width, group_size):
    assert Scheme("int4", 128).fitted_to(width) == Scheme("int4", group_size)


@pytest.mark.parametrize(("name", "most"), [("fp8", 0.03), ("int8", 0.015), ("nvfp4", 0.11)])
def test_a_cache_holds_heads_to_its_precision(name, most):
    torch.manual_seed(0)
    heads, dtype = torch.randn(50, 2, 32), CACHE_DTYPES[name]
    stored = to_cache(heads, 0.04, dtype)
    assert stored.shape == (50, 2, stored_width(32, dtype))
    assert most / 3 < error(from_cache(stored) * 0.04, heads) < most


@pytest.mark.parametrize("name", QUANTIZATIONS)
def test_weights_quantized_on_loading_stay_packed(tmp_path, name):
    sizes = {"vocab_size": 8, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    edit_json(tmp_path / "config.json", model_type="llama", num_attention_heads=4, **sizes)
    config = EngineConfig(model=tmp_path, load_format="dummy", device="cpu", quantization=name)
    cost = load_worker(config).info.cost
    bits = 8 * cost.layer_bytes / cost.layer_params
    assert 8 <= bits < 8.3 if "8" in name else 4 < bits < 4.7


@pytest.mark.parametrize(("name", "most"), [("int8", 0.004), ("nvfp4", 0.03)])
def test_narrow_caches_in_a_model(byte_llama, name, most):
    assert (
        most / 8 < error(logits_of(byte_llama, kv_cache_dtype=name), logits_of(byte_llama)) < most
    )


def test_searched_formats_point_to_stoker_quantize():
    with pytest.raises(ConfigError, match="stoker quantize --qformat int4_awq"):
        EngineConfig(model="m", quantization="int4_awq")
