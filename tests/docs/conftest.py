"""Tiny stand-ins for the models and files that the manual names, under those very names."""

import contextlib
import shutil

import pytest

from tests.support.folders import edit_json, edited_copy
from tests.support.manual import ROOT

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "


@pytest.fixture(scope="session")
def model(byte_llama, tmp_path_factory):
    folder = edited_copy(byte_llama, tmp_path_factory.mktemp("model"))

    edit_json(folder / "config.json", max_position_embeddings=8192)
    # With so many ends, answers are short.
    edit_json(folder / "generation_config.json", eos_token_id=list(range(100, 120)))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def stand_ins(model, tmp_path_factory):
    """Each name's maker, which is given the path."""

    def link(target):
        return lambda path: path.symlink_to(target)

    def adapter(path):
        from tests.support.adapters import save_adapter

        save_adapter(model, path, target_modules=["q_proj"])

    def llava(path):
        from tests.support.vision import save_vision_model

        save_vision_model("llava", path, model)

    def picture(path):
        from tests.support.vision import random_picture

        random_picture(0, 20, 20).save(path)

    def certificate(path):
        import trustme

        issued = trustme.CA().issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(path)
        issued.private_key_pem.write_to_path(path.with_suffix(".key"))

    def nemo(path):
        from tests.checkpoint.test_megatron import nemo_1

        nemo_1(path.with_suffix(""))

    def megatron(path):
        from tests.checkpoint.test_megatron import bridge

        shutil.move(bridge(path.parent / "saved"), path)

    def tokenizer(path):
        from tests.support.texts import word_tokenizer

        path.mkdir()
        word_tokenizer([f"▁w{index}" for index in range(50)]).save(str(path / "tokenizer.json"))

    def repository(path):
        from tests.support.commands import stoker

        stoker("repository", "init", model, path)

    return {
        "MODEL": link(model),
        "HuggingFaceTB/SmolLM2-135M-Instruct": link(model),
        "HuggingFaceTB/SmolLM2-360M-Instruct": link(model),
        "llava-hf/llava-1.5-7b-hf": llava,
        "cat.png": picture,
        "adapters/sql": adapter,
        "more-adapters": adapter,
        "./chat": adapter,
        "server.pem": certificate,
        "model.nemo": nemo,
        "run/iter_0001000": megatron,
        "TOKENIZER": tokenizer,
        "my-models": repository,
        "templates": lambda path: shutil.copytree(ROOT / "tests/triton/template", path),
        "benchmarks": link(ROOT / "benchmarks"),
    }


@pytest.fixture(scope="module")
def usual_server(model, tmp_path_factory):
    from tests.support.reader import SMOLLM, USUAL_SERVER, Servers

    folder = tmp_path_factory.mktemp("usual_server")
    (folder / SMOLLM).parent.mkdir()
    (folder / SMOLLM).symlink_to(model)
    with contextlib.chdir(folder):
        servers = Servers([(USUAL_SERVER, {})])
    yield servers
    servers.close()
