import contextlib
import json

import pytest

from stoker import ConfigError, RequestError
from stoker.protocols.job import ServedModel
from stoker.text.model_text import ModelText, TextSource
from stoker.tools.batch import run
from stoker.tools.batch.reading import InputFile
from stoker.tools.batch.requests import RowDefaults, RowTranslator
from tests.support.commands import start_batch, stoker
from tests.support.folders import edit_json, edited_copy
from tests.support.scripted import CALLS, ENDLESS, PLAIN, THINK
from tests.support.servers import wait_for

HELLO = "Hello there, Zürich"


def finish(*arguments):
    with start_batch(*arguments) as process:
        _, log = process.communicate(timeout=200)
    assert process.returncode == 0, log
    return log


def request(custom_id, url, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt", **body}}


def test_a_killed_batch_resumes_with_every_row_once(scripted, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    tools = [{"type": "function", "function": {"name": "weather"}}]
    # Two long prefixes take turns, and the cache has room for only one.
    prompts = [f"{'ab'[index % 2] * 200} {index} {PLAIN}" for index in range(300)]
    rows = [
        request("chat", "/v1/chat/completions", messages=[{"role": "user", "content": CALLS}]),
        request("text", "/v1/completions", prompt=ENDLESS),
        request("response", "/v1/responses", input=THINK),
        request("embedding", "/v1/embeddings", input="a"),
        {"prompt": THINK, "id": 7},
        {"prompt": "x" * 500},
        *prompts,
    ]
    rows[0]["body"]["tools"] = tools
    source.write_text("".join(json.dumps(row) + "\n" for row in rows) + "{oops\n")
    limits = ("--max-seq-len", 320, "--kv-cache-max-tokens", 320, "--tokens-per-block", 8)
    arguments = (scripted, source, output, "--max-tokens", 20, "--max-batch-size", 1, *limits)

    with start_batch(*arguments) as process:
        try:
            wait_for(lambda: output.exists() and output.read_bytes().count(b"\n") >= 10, 200)
        finally:
            process.kill()
    early = output.read_bytes().split(b"\n")[:-1]
    assert len(early) < len(rows)
    assert f"{len(early)} of 307 rows are already done" in finish(*arguments)

    lines = output.read_bytes().splitlines()
    assert set(early) <= set(lines)
    results = [json.loads(line) for line in lines]
    assert [result["line"] for result in results] == list(range(1, 308))
    chat, text, response, embedding, thought, too_long, *plain, broken = results
    assert (chat["custom_id"], chat["response"]["status_code"]) == ("chat", 200)
    assert chat["response"]["body"]["choices"][0]["finish_reason"] == "tool_calls"
    assert text["response"]["body"]["choices"][0]["text"] == " on and" * 10
    assert response["response"]["body"]["output"][1]["content"][0]["text"] == "It is four."
    assert (embedding["response"]["status_code"], embedding["error"]["param"]) == (400, "url")
    assert (thought["input"]["id"], thought["reasoning"]) == (7, "Let me see.")
    assert too_long["error"]["code"] == "context_length_exceeded"
    assert "not valid JSON" in broken["error"]["message"]
    assert [(each["input"]["prompt"], each["text"]) for each in plain] == [
        (prompt, HELLO) for prompt in prompts
    ]
    cached = [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in plain]
    assert sum(count < 200 for count in cached) <= 4

    assert "307 results, 3 of them errors" in finish(*arguments)
    assert output.read_bytes().splitlines() == lines


@pytest.mark.parametrize("new_content", ["other\n", ""])
def test_a_batch_stops_if_its_input_changes(scripted, tmp_path, monkeypatch, new_content):
    @contextlib.asynccontextmanager
    async def slow_start(*_):
        async def run_rows(rows, record):
            for row in rows:
                record({"line": row.line, "error": None})

        source.write_text(new_content)
        yield run_rows

    (source := tmp_path / "in.txt").write_text("one\ntwo\n")
    monkeypatch.setattr(run, "running_engine", slow_start)
    with pytest.raises(ConfigError, match="has changed since the batch began"):
        stoker("batch", scripted, source, tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == ""


@pytest.fixture
def prepare(scripted, tmp_path):
    folder = edited_copy(scripted, tmp_path / "model")
    edit_json(folder / "generation_config.json", temperature=0.6, top_k=20)
    text = ModelText(TextSource.resolve(str(folder)))

    def prepare(name, content, **defaults):
        (tmp_path / name).write_text(content)
        (row,) = InputFile.inspect(tmp_path / name).rows()
        job = RowTranslator(ServedModel("m", text, 4096, 320), RowDefaults(**defaults)).prepare(row)
        return text.tokenizer.decode(job.prompts[0]), job.params

    return prepare


def test_a_rows_options_beat_the_flags_which_beat_the_models(prepare):
    row = json.dumps(request("a", "/v1/completions", prompt="Hi", top_p=0.5))
    _, params = prepare("in.jsonl", row, options={"top_p": 0.9, "top_k": 5})
    assert (params.top_p, params.top_k, params.temperature, params.max_tokens) == (0.5, 5, 0.6, 16)


def test_plain_rows(prepare):
    prompt, params = prepare("in.txt", "Hi", system="Be brief.")
    assert prompt.startswith("<system>Be brief.<|end|>\n<user>Hi")
    assert (params.temperature, params.max_tokens) == (0, 1024)
    prompt, params = prepare("in.csv", "Prompt;Max Tokens;temperature\nHi;5;0,7", raw=True)
    assert (prompt, params.max_tokens, params.temperature) == ("Hi", 5, 0.7)
    _, params = prepare("in.jsonl", '{"prompt": "Hi", "max_tokens": 5.0, "seed": NaN}')
    assert (params.max_tokens, params.seed) == (5, None)
    with pytest.raises(RequestError, match="plain digits"):
        prepare("in.csv", "prompt;max_tokens\nHi;1.000")
    with pytest.raises(RequestError, match="cache_salt is not supported"):
        prepare("in.jsonl", '{"prompt": "Hi", "cache_salt": "a"}')
