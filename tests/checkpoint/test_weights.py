"""The right tensors are found among stray files, and damaged files are named."""

import json
from fractions import Fraction

import pytest
import torch
from safetensors.torch import save_file

from stoker.checkpoint.weights import open_weights
from stoker.core.errors import ModelError

TENSORS = {
    "norm": torch.arange(1, 65, dtype=torch.bfloat16),
    "linear": torch.arange(128.0).view(8, 16).to(torch.float8_e4m3fn),
    "scale": torch.tensor(0.5),
}
ZEROED = {"norm": torch.zeros(64, dtype=torch.bfloat16)}
FORMATS = [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)]


def assert_holds_the_tensors(folder):
    weights = open_weights(folder)
    assert sorted(weights.names()) == sorted(TENSORS)
    assert "absent" not in weights
    for name, expected in TENSORS.items():
        assert name in weights
        assert weights.read(name).dtype == expected.dtype
        assert torch.equal(weights.read(name).float(), expected.float())


def write_index(folder, whole, shard_of):
    (folder / f"{whole}.index.json").write_text(json.dumps({"weight_map": shard_of}))


@pytest.mark.parametrize(("whole", "save"), FORMATS)
def test_whole_file_wins_over_strays(tmp_path, whole, save):
    save(TENSORS, tmp_path / whole)
    save_file(ZEROED, tmp_path / "consolidated.safetensors")
    write_index(tmp_path, whole, {"norm": f"missing-{whole}"})
    assert_holds_the_tensors(tmp_path)


@pytest.mark.parametrize(("whole", "save"), FORMATS)
def test_index_decides_among_shards(tmp_path, whole, save):
    save({"norm": TENSORS["norm"]}, tmp_path / f"1-{whole}")
    save(TENSORS | ZEROED, tmp_path / f"2-{whole}")
    save(ZEROED | {"stray": torch.ones(1)}, tmp_path / f"3-{whole}")
    write_index(tmp_path, whole, dict.fromkeys(TENSORS, f"2-{whole}") | {"norm": f"1-{whole}"})
    assert_holds_the_tensors(tmp_path)


def test_safetensors_win_over_a_pickle(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors")
    torch.save(ZEROED, tmp_path / "pytorch_model.bin")
    assert_holds_the_tensors(tmp_path)


def test_pickle_from_before_archives(tmp_path):
    path = tmp_path / "pytorch_model.bin"
    torch.save({"norm": TENSORS["norm"]}, path, _use_new_zipfile_serialization=False)
    assert torch.equal(open_weights(tmp_path).read("norm"), TENSORS["norm"])


@pytest.mark.parametrize(("whole", "save"), FORMATS)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-40], "damaged"),
        (lambda data: data[:5], "damaged"),
        (lambda data: b"", "empty"),
        (lambda data: b"<html>Not found</html>", "damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
    ],
)
def test_damaged_file_is_named(tmp_path, whole, save, damage, cause):
    path = tmp_path / whole
    save(TENSORS, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=f"{whole} .*{cause}"):
        open_weights(tmp_path)


def test_pickled_objects_are_refused(tmp_path):
    torch.save({"norm": Fraction(1, 2)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="unsafe"):
        open_weights(tmp_path)


@pytest.mark.parametrize(
    ("shard_of", "cause"),
    [
        ({"norm": "gone.safetensors"}, "gone.safetensors, which is missing"),
        ({"norm": "../other.safetensors"}, "not a file in its folder"),
        ({}, "weight_map"),
    ],
)
def test_bad_index(tmp_path, shard_of, cause):
    write_index(tmp_path, "model.safetensors", shard_of)
    with pytest.raises(ModelError, match=cause):
        open_weights(tmp_path)


def test_missing_weights_and_missing_tensor(tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(ModelError, match=r"it has model\.gguf"):
        open_weights(tmp_path)
    save_file(TENSORS, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="no tensor lm_head"):
        open_weights(tmp_path).read("lm_head")
