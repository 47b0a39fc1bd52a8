"""Generated requests, and datasets as people save them."""

import pytest

from stoker import ConfigError
from stoker.tools.bench.workload import (
    BenchRequest,
    random_id_requests,
    random_text_requests,
    read_dataset,
)

DATASET = (
    '{"task_id": 0, "input_ids": [1, 2, 3], "prompt": "unused", "output_tokens": 4}\n'
    "\n"
    '{"task_id": 1, "input_ids": null, "prompt": "Zürich\u2028!", "output_tokens": 5.0}\n'
    '{"task_id": 2, "logits": [7], "output_tokens": 1}'
)


def test_random_ids_differ_between_calls_unless_seeded():
    requests = random_id_requests(5, 40, 7, vocab_size=9)
    assert [(len(request.prompt), request.output_len) for request in requests] == [(40, 7)] * 5
    assert {token for request in requests for token in request.prompt} == set(range(9))
    assert requests != random_id_requests(5, 40, 7, vocab_size=9)
    assert random_id_requests(5, 40, 7, 9, seed=1) == random_id_requests(5, 40, 7, 9, seed=1)


def test_shared_prefixes():
    requests = random_text_requests(12, 20, 4, shared_prefix_len=12, num_prefixes=3)
    prompts = [tuple(request.prompt.split()) for request in requests]
    assert {len(prompt) for prompt in prompts} == {20}
    assert len({prompt[:12] for prompt in prompts}) == 3
    assert len({prompt[12:] for prompt in prompts}) == 12
    with pytest.raises(ConfigError, match="cannot be longer"):
        random_text_requests(1, 4, 4, shared_prefix_len=5)


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_dataset(tmp_path, encoding, line_end):
    path = tmp_path / "data.jsonl"
    path.write_text(DATASET, encoding=encoding, newline=line_end)
    expected = [BenchRequest([1, 2, 3], 4), BenchRequest("Zürich\u2028!", 5), BenchRequest([7], 1)]
    assert read_dataset(path) == expected
    assert read_dataset(path, 2) == expected[:2]
    with pytest.raises(ConfigError, match="holds 3 requests"):
        read_dataset(path, 4)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a", "output_tok', "whole JSON object"),
        ("[1]", "one JSON object"),
        ('{"prompt": "a"}', "output_tokens is missing"),
        ('{"prompt": "a", "output_tokens": 0}', "at least 1"),
        ('{"input_ids": [1, -2], "output_tokens": 1}', "-2"),
        ('{"input_ids": "1 2", "output_tokens": 1}', "list of token ids"),
        ('{"output_tokens": 1}', "give input_ids"),
    ],
)
def test_bad_line_is_named(tmp_path, line, cause):
    path = tmp_path / "data.jsonl"
    path.write_text('{"prompt": "a", "output_tokens": 1}\n' + line)
    with pytest.raises(ConfigError, match=f"line 2: .*{cause}"):
        read_dataset(path)
