"""A checkpoint that megatron-core wrote, and the same tensors as NeMo packs them."""

import io
import json
import pickle
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from stoker import LLM, ModelError, SamplingParams
from stoker.checkpoint.megatron.shards import list_tensors
from tests.support.commands import stoker
from tests.support.texts import word_tokenizer

RUN = Path(__file__).parent / "megatron"
SHARDS = RUN / "iter_0000010"
SHAPE = {"num_layers": 2, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4}
SHAPE |= {
    "num_query_groups": 2,
    "kv_channels": 8,
    "rotary_base": 5000,
    "layernorm_epsilon": "1e-05",
}
NEMO_1 = SHAPE | {"activation": "fast-swiglu", "normalization": "rmsnorm", "mcore_gpt": True}
NEMO_1 |= {"max_position_embeddings": "${.encoder_seq_length}", "encoder_seq_length": 128}
NEMO_1 |= {"scale_positional_embedding": True, "scale_factor": 4}
MCORE = SHAPE | {"gated_linear_unit": True, "seq_length": 128}
MCORE["activation_func"] = {"_call_": False, "_target_": "torch.nn.functional.silu"}


def write_yaml(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(content).replace("'1e-05'", "1e-05"))


def packed(folder, mode="w", **changes):
    write_yaml(folder / "model_config.yaml", NEMO_1 | changes)
    with tarfile.open(folder.with_suffix(".nemo"), mode) as archive:
        archive.add(folder, ".")
    return folder.with_suffix(".nemo")


def nemo_1(folder, **changes):
    shutil.copytree(SHARDS, folder / "model_weights")
    return packed(folder, "w:gz", **changes)


def nemo_1_zarr(folder):
    for name, tensor in list_tensors(SHARDS).items():
        whole, array = tensor.read(), folder / "model_weights" / f"model.{name}"
        array.mkdir(parents=True)
        halves = whole.chunk(2)
        facts = {
            "shape": whole.shape,
            "chunks": halves[0].shape,
            "dtype": "<f4",
            "compressor": None,
        }
        (array / ".zarray").write_text(json.dumps(facts))
        for index, half in enumerate(halves):
            (array / (str(index) + ".0" * (whole.ndim - 1))).write_bytes(half.numpy().tobytes())
    return packed(folder)


def nemo_1_by_rank(folder):
    """Megatron's chunks are its two ranks' own tensors, with a rank's gate and up apart."""
    ranks = [{"model.decoder.layers.0.mlp.linear_fc1._extra_state": io.BytesIO()}, {}]
    for name, tensor in list_tensors(SHARDS).items():
        layers = {name.replace("layers.", f"layers.{i}."): tensor.layer(i) for i in (0, 1)}
        for key, each in (layers if "layers." in name else {name: tensor}).items():
            chunks = sorted(each.chunks, key=lambda chunk: chunk.offsets)
            for index, rank in enumerate(ranks):
                own = chunks[index::2] or chunks
                rank[f"model.{key}"] = torch.cat([x.load().reshape(x.sizes) for x in own])
    for index, rank in enumerate(ranks):
        (folder / f"mp_rank_0{index}").mkdir(parents=True)
        torch.save(rank, folder / f"mp_rank_0{index}" / "model_weights.ckpt")
    return packed(folder)


def nemo_2(folder):
    shutil.copytree(SHARDS, folder / "weights")
    scaling = {"scale_factor": 4, "old_context_len": 8192}
    write_yaml(folder / "context" / "model.yaml", {"config": MCORE | scaling})
    return folder


def bridge(folder):
    shutil.copytree(SHARDS, folder)
    scaling = {"rope_scaling": True, "rope_scaling_factor": 4.0}
    write_yaml(folder / "run_config.yaml", {"model": MCORE | scaling})
    return folder


def convert(source, tmp_path):
    stoker("convert", "--model_dir", source, "--output_dir", tmp_path / "out", "--dtype", "float32")


@pytest.mark.parametrize(
    "save", [lambda _: RUN, nemo_1, nemo_1_zarr, nemo_1_by_rank, nemo_2, bridge]
)
def test_the_logits_are_megatrons(save, tmp_path):
    convert(save(tmp_path / "saved"), tmp_path)
    expected = load_file(RUN / "logits.safetensors")
    params = SamplingParams(max_tokens=1, return_context_logits=True)
    with LLM(tmp_path / "out", skip_tokenizer_init=True, device="cpu", dtype="float32") as llm:
        logits = llm.generate(expected["ids"].tolist(), params, use_tqdm=False).context_logits
    torch.testing.assert_close(logits[-8:], expected["logits"], atol=2e-4, rtol=0)
    assert not list(tmp_path.glob("*.stoker"))


def test_quantize_takes_its_tokenizer_and_drops_the_padding(tmp_path):
    folder = nemo_2(tmp_path / "saved")
    (folder / "context" / "nemo_tokenizer").mkdir()
    tokenizer = word_tokenizer([f"▁w{index}" for index in range(50)])
    tokenizer.save(str(folder / "context" / "nemo_tokenizer" / "tokenizer.json"))
    stoker("quantize", "--nemo_ckpt_path", folder, "--output_dir", tmp_path / "out")
    with LLM(tmp_path / "out", device="cpu") as llm:
        assert llm.info.vocab_size == tokenizer.get_vocab_size() < 64
        assert llm.generate("w1", use_tqdm=False).outputs[0].text.startswith(" w")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rotary_percentage": 0.5}, "sets rotary_percentage"),
        ({"activation": "squared-relu"}, "sets activation"),
        ({"activation_func": "torch.nn.functional.gelu"}, "activation_func is torch"),
        ({"num_query_groups": 4}, "linear_qkv has 64 rows"),
        ({"num_layers": 1}, "2 layers, not 1"),
        ({"hidden_size": None}, "no hidden_size"),
    ],
)
def test_what_is_no_llama_is_refused_by_name(changes, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        convert(nemo_1(tmp_path / "saved", **changes), tmp_path)


def test_an_archive_without_settings_is_refused(tmp_path):
    tarfile.open(tmp_path / "a.nemo", "w").close()
    with pytest.raises(ModelError, match=r"none of model_config\.yaml"):
        convert(tmp_path / "a.nemo", tmp_path)


def test_other_commands_point_to_convert(tmp_path):
    (tmp_path / "a.nemo").touch()
    for model in (tmp_path / "a.nemo", RUN):
        with pytest.raises(ModelError, match="stoker convert --model-dir"):
            LLM(model, device="cpu")


@pytest.mark.parametrize("kind", ["parent", "absolute", "link"])
def test_no_member_is_written_outside(kind, tmp_path):
    names = {"parent": "../../outside", "absolute": str(tmp_path / "outside"), "link": "link"}
    member = tarfile.TarInfo(names[kind])
    if kind == "link":
        member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "a.nemo", "w") as archive:
        archive.addfile(member)
        archive.addfile(tarfile.TarInfo("link/outside"))
    with pytest.raises(ModelError, match="leads outside"):
        convert(tmp_path / "a.nemo", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["a.nemo"]


@pytest.mark.parametrize("name", [".metadata", "common.pt", "model_weights.ckpt", "__0_0.distcp"])
def test_no_pickled_code_runs(name, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    folder = shutil.copytree(SHARDS, tmp_path / "saved")
    if name == "model_weights.ckpt":
        (folder / ".metadata").unlink()
    if name in (".metadata", "__0_0.distcp"):
        (folder / name).write_bytes(pickle.dumps(Touch(), 2))
    else:
        torch.save({"args": Touch()}, folder / name)
    with pytest.raises(ModelError, match="Cannot import"):
        convert(folder, tmp_path)
    assert not (tmp_path / "touched").exists()
