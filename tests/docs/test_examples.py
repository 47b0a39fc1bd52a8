"""Every example in the manual runs, in its page's order, but for those in NOT_RUN."""

import argparse
import json
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
import urllib.request
from pathlib import Path
from unittest.mock import patch

import pytest
import typer
import yaml

from stoker.cli.main import app
from stoker.cli.options import engine_config
from tests.support.manual import PAGES, ROOT, blocks_of, expand, prose_of
from tests.support.reader import Reader

# By what they begin with. These are still parsed, as far as the parser is ours or is installed.
NOT_RUN = {
    r"pip install |scripts/test": "It changes the environment that the tests run in.",
    r"stoker tune |.* compute-sanitizer ": "It needs a GPU.",
    r"stoker bench latency benchmarks/configs/llama-3.1-8b": "It has 8B parameters.",
    r"stoker serve MODEL --tp.size [48]|torchrun |srun |mpirun |RANK=": "It needs several GPUs.",
    r"stoker serve .* --server.role |stoker route \S+ \S+ \S+ \S+$": "It needs NIXL and GPUs.",
    r"stoker batch .* --ray ": "It needs a Ray cluster.",
    r"docker |kubectl |helm install ": "It needs Docker or a cluster.",
    r"python benchmarks/": "It takes minutes, or a GPU.",
    r"aiperf |genai-perf |lm_eval ": "It is another project's program.",
}
READERS = {"yaml": lambda text: list(yaml.safe_load_all(text)), "toml": tomllib.loads}
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def reasons_not_to_run(command):
    return [pattern for pattern in NOT_RUN if re.match(pattern, command)]


def parse_stoker(arguments):
    command = typer.main.get_command(app)
    context = command.context_class(command, **command.context_settings)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    values = command.make_context(command.name, arguments, context).params
    if (names := engine_config.__annotations__.keys() - {"return"}) <= values.keys():
        engine_config(**{name: values[name] for name in names})


def parse_script(script, arguments):
    """Runs it as far as its parser, and gives that the arguments."""

    class HasParser(Exception):
        pass

    def stop(parser, *_):
        raise HasParser(parser)

    if "ArgumentParser(" not in script.read_text():
        assert not arguments
        return
    with (
        patch.object(argparse.ArgumentParser, "parse_known_args", stop),
        patch.object(argparse.ArgumentParser, "parse_intermixed_args", stop),
        patch.object(sys, "path", [str(script.parent), *sys.path]),
        pytest.raises(HasParser) as stopped,
    ):
        runpy.run_path(str(script), run_name="__main__")
    stopped.value.args[0].parse_intermixed_args(arguments)


def parse(command):
    words, _ = expand(command)
    for word in words:
        if re.match(r"(benchmarks|deploy|scripts|tests)/", word):
            assert (ROOT / word).exists()
    if words[0] == "pip":
        extras = re.fullmatch(r"\.(?:\[(.*)\])?", words[2])[1]
        assert not extras or set(extras.split(",")) <= EXTRAS.keys()
    elif words[0] == "python":
        parse_script(ROOT / words[1], words[2:])
    elif words[0] == "helm" and shutil.which("helm"):
        subprocess.run(["helm", "template", *words[2:]], cwd=ROOT, check=True, capture_output=True)
    elif "stoker" in words[:-2]:
        parse_stoker(words[words.index("stoker") + 1 :])


def follow(block, reader):
    if block.file:
        reader.stop_servers()  # Which were given without this file.
        Path(block.file).write_text(block.text, encoding="utf-8")
    elif block.language == "python":
        reader.python(block.text)
    elif block.language in ("sh", "console"):
        for command in block.commands():
            if reasons_not_to_run(command):
                parse(command)
                continue
            printed = reader.shell(command)
            if block.language == "console":
                assert block.text.endswith("\n" + printed)
    elif block.language in ("text", ""):
        assert not re.search(
            r"^(\$|stoker \w+ \S|python|pip|curl|import) ", block.text, re.MULTILINE
        )
    else:
        READERS[block.language](block.text)


@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.stem)
def test_a_page_can_be_followed(page, stand_ins, usual_server, tmp_path, monkeypatch):
    if missing := [name for name in ("curl", "openssl") if not shutil.which(name)]:
        pytest.skip(f"needs {missing}")
    monkeypatch.chdir(tmp_path)
    blocks, reader = blocks_of(page), Reader(usual_server)
    for name, make in stand_ins.items():
        if any(name in block.text for block in blocks):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            make(tmp_path / name)
    try:
        for block in blocks:
            follow(block, reader)
    finally:
        reader.stop_servers()


def test_each_reason_not_to_run_is_needed():
    blocks = [x for page in PAGES for x in blocks_of(page) if x.language in ("sh", "console")]
    commands = [command for block in blocks for command in block.commands()]
    assert {x for command in commands for x in reasons_not_to_run(command)} == NOT_RUN.keys()


def test_the_metrics_in_the_manual_are_a_servers(usual_server):
    url = usual_server.localized("http://127.0.0.1:8000")
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    fetch(f"{url}/v1/completions", json.dumps({"prompt": "Hi", "max_tokens": 2}).encode()).close()
    with fetch(f"{url}/metrics") as reply:
        served = set(re.findall(r"^# TYPE (\S+)", reply.read().decode(), re.MULTILINE))
    prose = "".join(map(prose_of, PAGES))
    named = set(re.findall(r"`((?:stoker_|vllm:|trtllm_|nv_)\w+)`", prose))
    assert {name for name in served if name.startswith(("stoker_", "vllm:", "trtllm_"))} <= named
    needs_a_gpu_or_a_flag = re.compile(r"nv_gpu_|nv_energy_|nv_inference_request_summary_us")
    absent = {name for name in named - served if not needs_a_gpu_or_a_flag.match(name)}
    assert absent == {"nv_trt_llm_v1_metrics"}  # As the page says.
