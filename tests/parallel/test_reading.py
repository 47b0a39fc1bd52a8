"""A rank takes only its cut of a layer from a checkpoint's files, whatever their format."""

from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stoker.checkpoint import weights
from stoker.layers.cuts import Columns, Cut, cut_linear
from stoker.layers.formats import plain_weight
from stoker.layers.pieces import Part
from stoker.worker.blueprint import read_blueprint
from tests.support.commands import stoker
from tests.support.ranks import on_cpu

PUBLISHED = Path(__file__).parents[1] / "checkpoint" / "published"
CPU = torch.device("cpu")


class CountingReads(TorchDispatchMode):
    """The bytes that ops copy out of some tensors."""

    def __init__(self, tensors):
        super().__init__()
        self.storages, self.num_bytes = {x.untyped_storage().data_ptr() for x in tensors}, 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result, first = op(*arguments, **options or {}), arguments[0]
        sources = [x for x in (first if isinstance(first, list) else [first]) if torch.is_tensor(x)]
        if not op.is_view and any(x.untyped_storage().data_ptr() in self.storages for x in sources):
            is_index = op is torch.ops.aten.index.Tensor
            self.num_bytes += result.nbytes if is_index else sum(x.nbytes for x in sources)
        return result


def assert_reads_only_cuts(folder, monkeypatch):
    """Of rows that break up words and blocks, and of a run of columns."""
    opened, open_file = [], weights._open_file

    def open_and_note(path):
        tensors = {name: read() for name, read in open_file(path).items()}
        opened.extend(x for x in tensors.values() if x.ndim == 2)
        return {name: lambda x=x: x for name, x in tensors.items()}

    monkeypatch.setattr(weights, "_open_file", open_and_note)
    blueprint = read_blueprint(on_cpu(folder))
    source, config = blueprint.open_source(CPU, torch.float32), blueprint.stored.config
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    rows = Cut(torch.tensor([*range(3, 9), *range(hidden - 7, hidden)]))
    for name, inputs, cut in [
        ("self_attn.q_proj", hidden, rows),
        ("mlp.down_proj", inner, rows),
        ("mlp.down_proj", inner, Cut(columns=Columns(32, 64, 32))),
    ]:
        part = Part(f"model.layers.0.{name}", hidden, inputs)
        with CountingReads(opened) as all_of_it:
            whole = source.linear({part.name: hidden}, inputs)
        with CountingReads(opened) as some:
            piece = source.piece(part, cut)
        expected = cut_linear(whole, cut, CPU)
        assert plain_weight(piece, torch.float32).equal(plain_weight(expected, torch.float32))
        assert (piece.packed and piece.packed.kind) == (expected.packed and expected.packed.kind)
        is_scattered = cut.columns and whole.packed and whole.packed.input_order is not None
        assert some.num_bytes > 0
        assert is_scattered or some.num_bytes < 0.55 * all_of_it.num_bytes


@pytest.mark.parametrize("name", sorted(x.parent.name for x in PUBLISHED.glob("*/config.json")))
def test_published_formats(name, monkeypatch):
    assert_reads_only_cuts(PUBLISHED / name, monkeypatch)


@pytest.mark.parametrize(
    "flags", ["", "--use_nvfp4", "--use_weight_only --weight_only_precision int4_gptq"]
)
def test_tensorrt_llms_rank_files(flags, byte_llama, tmp_path, monkeypatch):
    flags += " --tp_size 2 --device cpu --calib_size 1 --calib_max_seq_length 8 --group_size 32"
    stoker("convert", "--model_dir", byte_llama, "--output_dir", tmp_path, *flags.split())
    assert_reads_only_cuts(tmp_path, monkeypatch)
