"""Command lines that were written for other programs, and `--help`."""

import logging
import re

import pytest
import typer

from stoker.cli import help_page
from stoker.cli.borrowed_flags import RENAMED
from stoker.cli.command import own_flags
from stoker.cli.main import app
from stoker.core.errors import ConfigError
from stoker.server import supervisor
from tests.support.commands import stoker

COMMANDS = typer.main.get_command(app).commands


def parsed(line):
    name, *arguments = line.split()
    return COMMANDS[name].make_context(name, arguments).params


@pytest.fixture
def serve(monkeypatch, caplog):
    started = []
    caplog.set_level(logging.INFO, "stoker")
    monkeypatch.setattr(supervisor, "serve_model", lambda *given, **_: started.append(given))
    monkeypatch.setattr(supervisor, "serve_repository", lambda *given: started.append(given))
    return lambda line: (stoker("serve", *line.split()), started.pop())[1]


def test_vllms_line_starts_the_same_server(serve, caplog, tmp_path):
    own = serve(
        "a/b --max-seq-len 99 --max-batch-size 3 --tp-size 2 --dtype float16 --port 1 "
        "--disable-block-reuse --disable-cuda-graphs --kv-cache-dtype fp8"
    )
    assert own == serve(
        "--max-model-len=99 --trust-remote-code --model a/b --max_num_seqs 3 -tp 2 --dtype half "
        "--enable-auto-tool-choice --tool-call-parser hermes --port 1 --no-enable-prefix-caching "
        "--enforce-eager --kv-cache-dtype=fp8_e4m3 --data-parallel-size 1"
    )
    assert "from --enable-auto-tool-choice, --tool-call-parser: the chat template" in caplog.text
    (path := tmp_path / "vllm.yaml").write_text(
        "model: a/b\nmax-model-len: 99\nmax-num-seqs: 3\ntensor-parallel-size: 2\nport: 1\n"
        "enable-prefix-caching: false\nenforce-eager: true\ntool-call-parser: hermes\n"
        "data-parallel-size: 1\nenable-expert-parallel: false\n"
    )
    assert own == serve(f"--config {path} --dtype float16 --kv-cache-dtype fp8")


def test_trtllm_serves_and_tritonservers_idle_flags_change_nothing(serve, caplog):
    assert serve("--backend pytorch a/b --log_level=info --max_beam_width 4") == serve("a/b")
    idle = "--log-info=true --cache-config local,size=1 --id x --multi-model --log-format default"
    idle += " --allow-sagemaker false --reuse-grpc-port=0 --log-verbose"
    assert serve(f"{idle} --model-repo=r") == serve("--model-repository r")
    assert "from --cache-config, --id:" in caplog.text


def test_trtllm_serves_settings_for_experts_start_the_same_server(serve, caplog, tmp_path):
    (path := tmp_path / "experts.yaml").write_text(
        "enable_attention_dp: true\nattention_dp_config:\n  enable_balance: true\n"
        "moe_config:\n  backend: DEEPGEMM\nstream_interval: 10\n"
    )
    own = serve("a/b --tp-size 4 --ep-size 2 --enable-attention-dp")
    assert serve(f"a/b --tp 4 --ep 2 --extra_llm_api_options {path}") == own
    assert "here: attention_dp_config, moe_config, stream_interval." in caplog.text


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--gpu-memory-utilization 0.8", "--free-gpu-memory-fraction"),
        ("--lora-modules a=b c=d", "Use --lora,"),
        ("-ep", "Use --ep-size"),
        ("-dp 2", "--enable-attention-dp"),
        ("--quantization awq", "files say what it is"),
        ("--allow-sagemaker=true", "Use the routes under /v1"),
        ("--api-key --log-requests", "--api-key needs a value"),
        ("--strict-readiness --http_port=1", "the flag --http-port comes next"),
    ],
)
def test_a_flag_with_another_meaning_or_no_value_is_refused(serve, flag, advice):
    with pytest.raises(ConfigError, match=advice):
        serve(f"a/b {flag}")


def test_a_value_is_never_taken_for_a_flag():
    values = parsed("generate --system --enforce-eager m -- --backend")
    assert (values["system"], values["prompt"]) == ("--enforce-eager", "--backend")
    assert values["cuda_graphs"]


def test_commands_take_each_others_spellings():
    assert parsed("quantize m --quantization fp8") == parsed("quantize --model-dir m --qformat fp8")
    assert parsed("build m --qformat fp8") == parsed("build --model m --quantization fp8")
    assert parsed("plan m --tensor-parallel-size 2") == parsed("plan m --tp-size 2")
    assert set(RENAMED.values()) <= {x for c in COMMANDS.values() for x in own_flags(c)}


def test_help_has_each_flag_once_under_its_topic():
    page = stoker("serve", "--help")
    sections = dict(re.findall(r"^(\S[^\n]*):\n((?: .*\n)+)", page, re.MULTILINE))
    assert len(re.findall(r"^  -", sections["Options"], re.MULTILINE)) < 10
    assert "--api-key KEY" in sections["Security"]
    assert "--max-seq-len N" in sections["Batch and context"]
    assert "STOKER_BLOCK_REUSE" in page and "STOKER_API_KEY" not in page
    shown = [each for each in COMMANDS["serve"].params if not each.hidden]
    assert len(re.findall(r"^  --", page, re.MULTILINE)) == len(shown) - 1  # But for MODEL.
    assert help_page._TOPIC_OF.keys() <= {each.name for each in shown}
