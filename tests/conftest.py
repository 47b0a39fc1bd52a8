"""Models that tests share. Imports are lazy, so a test pays only for what it uses."""

import gc
import os
import shutil

import pytest

# Workers take whole files in turn. These go first, so that none is left to finish alone.
LONGEST_FIRST = [
    "kernels/test_compiles.py",
    "oracle/test_equivalence.py",
    "oracle/test_real_models.py",
    "kernels/test_engine.py",
    "parallel/",
    "server/",
    "triton/",
    "test_install.py",
    "tools/",
    "kernels/",
    "speculation/",
    "oracle/",
    "cli/",
]


def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would sort files by their numbers of tests.
    # Triton reads this as it is imported, which transformers may do before any test of a kernel.
    if not (shutil.which("nvidia-smi") and has_gpu()):
        os.environ["TRITON_INTERPRET"] = "1"
    gc.set_threshold(100_000)  # A full collection walks a million objects of the libraries.


def pytest_collection_modifyitems(config, items):
    def place(item):
        name = item.nodeid.removeprefix("tests/")
        return [*map(name.startswith, LONGEST_FIRST), True].index(True)

    if hasattr(config, "workerinput"):
        items.sort(key=place)


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


def download(name):
    from stoker.checkpoint.hub import resolve_model

    return resolve_model(name)


@pytest.fixture(scope="session")
def smollm():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def pythia():
    return download("EleutherAI/pythia-14m")


@pytest.fixture(scope="session")
def gpt2():
    return download("openai-community/gpt2")


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    from tests.support.scripted import save_scripted_model

    return save_scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A random float32 Llama with grouped queries, 256 tokens, no EOS and no tokenizer."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        # Large enough that attention is far from uniform, so that positions decide the tokens.
        initializer_range=0.2,
        bos_token_id=None,
        eos_token_id=None,
    )
    folder = tmp_path_factory.mktemp("tiny_llama")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = LlamaForCausalLM(config)
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def free_drafts(monkeypatch):
    """Drafts cost next to nothing, as they would beside a large target."""
    from msgspec import structs

    from stoker.worker import startup

    describe, free = startup.describe_drafting, {"cost": 0.0, "rows_per_step_time": 200}
    free |= dict.fromkeys(("waiting_cost", "context_cost", "catch_up_cost"), 0.0)
    monkeypatch.setattr(
        startup, "describe_drafting", lambda *a: structs.replace(describe(*a), **free)
    )


@pytest.fixture(scope="session")
def byte_llama(tiny_llama, tmp_path_factory):
    """The tiny Llama with a token for each byte, and a few large channels, as real models have."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    from tests.support.folders import edit_weights, edited_copy

    def add_outliers(tensors):
        for name, weight in tensors.items():
            if "layernorm" in name:
                weight[::16] *= 12
            elif "embed" in name:  # Layers that outweigh the residual would magnify any rounding.
                weight *= 12
            elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
                weight[:, ::16] /= 6
                weight /= 3

    folder = edited_copy(tiny_llama, tmp_path_factory.mktemp("byte_llama"))
    edit_weights(folder, add_outliers)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
