import subprocess
import sys

import pytest
from typer.testing import CliRunner

from stoker import CapacitySchedulerPolicy
from stoker.cli.main import app
from tests.support.texts import FOX, FOX_11, save_foxes_model


def stoker(*arguments, input=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), input, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run(*arguments, python_flags=()):
    command = [sys.executable, *python_flags, "-m", "stoker", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_help_imports_no_torch():
    done = run("--help", python_flags=["-X", "importtime"])
    assert all(command in done.stdout for command in ("serve", "generate", "chat"))
    assert "typer" in done.stderr
    assert "torch" not in done.stderr


@pytest.mark.parametrize("separator", ["-", "_"])
def test_flags_take_either_separator(separator, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "stoker.server.supervisor.serve_model", lambda *a, **k: calls.append((*a, k))
    )

    def flag(words):
        return "--" + separator.join(words.split())

    stoker(
        *("serve", "my_model", flag("max batch size"), 3, flag("served model name") + "=a_b"),
        *(flag("kv cache free gpu memory fraction"), 0.5, flag("kv cache dtype"), "fp8"),
        *(flag("scheduler policy"), "guaranteed_no_evict", flag("disable block reuse")),
    )
    ((config, server, options),) = calls
    cache, policy = config.kv_cache_config, config.scheduler_config.capacity_scheduler_policy
    assert (config.model, config.max_batch_size) == ("my_model", 3)
    assert (cache.free_gpu_memory_fraction, cache.dtype) == (0.5, "fp8")
    assert not cache.enable_block_reuse
    assert policy is CapacitySchedulerPolicy.GUARANTEED_NO_EVICT
    assert (options["served_model_name"], server.http.host) == ("a_b", "127.0.0.1")


def test_generate_uses_the_chat_template_unless_raw(smollm):
    flags = ("--max-seq-len", 64, "--max-tokens", 11)
    answer = stoker("generate", smollm, "What is the capital of France?", *flags)
    assert answer == "The capital of France is Paris.\n"
    assert stoker("generate", smollm, FOX, "--raw", *flags) == FOX_11 + "\n"


def test_generate_continues_text_when_there_is_no_template(tmp_path):
    (save_foxes_model(tmp_path) / "chat_template.jinja").unlink()
    assert stoker("generate", tmp_path, "red", "--max-seq-len", 64) == " foxes run\n"
    piped = stoker("generate", tmp_path, "-", "--max-seq-len", 64, input="\ufeffred\r\n")
    assert piped == " foxes run\n"


def test_chat_keeps_its_history_until_cleared(tmp_path):
    template = save_foxes_model(tmp_path) / "first.jinja"
    template.write_text("{{ messages[0].content }}")
    lines = ["red", "fox", "/clear", "red " * 64, "", "/help", "/claer", "fox", "/clear"]
    lines += ['"""red', "", "red fox", '"""', "/exit", "red"]
    flags = ("--chat-template", template, "--max-seq-len", 64)
    answers = stoker("chat", tmp_path, *flags, input="\r\n".join(lines))
    assert answers.splitlines() == [" foxes run", " foxes run", "es run", "es run"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "./[bold]missing", "Hi"], "./[bold]missing does not exist"),
        (["generate", "m", "Hi", "--dtype", "int3"], "dtype must be one of"),
        (["generate", "m", "Hi", "--temperature", "nan"], "temperature must be"),
        (["chat", "m", "--chat-template", "missing.jinja"], "Cannot read missing.jinja"),
        (["serve", "./missing", "--port", "0"], "./missing does not exist"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause):
    done = run(*arguments)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in line
