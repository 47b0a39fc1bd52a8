import json
import tracemalloc

import pytest

from stoker import ConfigError, KvCacheConfig
from stoker.core.config import EngineConfig
from stoker.tools.batch.reading import InputFile
from stoker.tools.batch.requests import RowDefaults
from stoker.tools.batch.results import Results
from stoker.tools.batch.run import Batch

PROMPTS = ['Say "grüezi", twice; then stop', "two\nlines"]
TABLE = 'id{0}Prompt\n1{0}"Say ""grüezi"", twice; then stop"\n\n{0}\n2{0}"two\nlines"\n'


def read(tmp_path, name, content, encoding="utf-8", **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return list(InputFile.inspect(path, **options).rows())


def prompts(rows):
    return [row.error_with_advice or row.fields[row.prompt_key] for row in rows]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("in.csv", TABLE.format(delimiter)) for delimiter in ",;\t|"),
        ("in.CSV", "sep=;\nMy prompts\n\n" + TABLE.format(";")),
        ("in.jsonl", f'\n{{"prompt": {json.dumps(PROMPTS[0])}}}\n \n{json.dumps(PROMPTS[1])}'),
        ("in.txt", "".join(json.dumps({"text": prompt}) + "\n" for prompt in PROMPTS)),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, line_end, encoding):
    assert prompts(read(tmp_path, name, content.replace("\n", line_end), encoding)) == PROMPTS


def test_one_prompt_a_line(tmp_path):
    lines = ["a, b; c", '"Hi" she said', "d"]
    content = "\r\n\r\n".join(lines)
    rows = read(tmp_path, "in.txt", content, "utf-8-sig")
    assert (prompts(rows), [row.line for row in rows]) == (lines, [1, 3, 5])
    assert prompts(read(tmp_path, "in.csv", "prompt\n" + content)) == lines


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.jsonl", b'"a"\n{"prompt": \n"c"', "not valid JSON"),
        ("in.jsonl", b'"a"\n7\n"c"', "an object or a string"),
        ("in.jsonl", b'"a"\n{"ask": "b"}\n"c"', "--column"),
        ("in.txt", b"a\nZ\xfcrich\nc", "--encoding"),
        ("in.csv", b'id,prompt\n1,a\n2,"b\n3,c\n', "quotes do not match"),
        ("in.csv", b"id,prompt\n1,a\n2,b, and more\n3,c\n", "3 cells"),
    ],
)
def test_a_bad_row_spoils_no_other(tmp_path, name, content, cause):
    first, bad, last = prompts(read(tmp_path, name, content))
    assert (first, last) == ("a", "c")
    assert cause in bad


def test_options_settle_what_is_ambiguous(tmp_path):
    content = "instruction,input\nZürich,b\n".encode("cp1252")
    with pytest.raises(ConfigError, match="--column"):
        read(tmp_path, "in.csv", content)
    path = tmp_path / "in.csv"
    rows = InputFile.inspect(path, encoding="cp1252", column="Instruction").rows()
    assert prompts(rows) == ["Zürich"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", b"a,b\n1,2\n", "no column named prompt"),
        ("in.json", b'[\n{"prompt": "a"}\n]', "one object on each line"),
        ("in.xlsx", b"PK\x03\x04", "not text"),
    ],
)
def test_a_file_that_is_wrong_as_a_whole(tmp_path, name, content, cause):
    with pytest.raises(ConfigError, match=cause):
        read(tmp_path, name, content)


def test_reading_holds_no_rows(tmp_path):
    path = tmp_path / "in.csv"
    path.write_text("id,prompt\n" + f"1,{'word ' * 200}\n" * 4000)
    tracemalloc.start()
    num_rows = sum(1 for _ in InputFile.inspect(path).rows())
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert num_rows == 4000
    assert peak_bytes < path.stat().st_size / 10


def write_results(path, *lines, digest="a", settings=None, overwrite=False):
    with Results(path, 9) as results:
        results.open(digest, settings or {}, overwrite=overwrite)
        done = [line for line in range(10) if results.has(line)]
        for line in lines:
            results.add({"line": line, "error": None})
    return done


def test_a_cut_at_any_byte_loses_only_the_unfinished_line(tmp_path):
    path = tmp_path / "out.jsonl"
    write_results(path, 3, 1, 2)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        kept = [3, 1, 2][: whole[:size].count(b"\n")]
        assert write_results(path, 9) == sorted(kept)
        assert [json.loads(line)["line"] for line in path.read_bytes().splitlines()] == [*kept, 9]


def test_other_results_are_never_mixed_in_or_lost(tmp_path):
    path, progress = tmp_path / "out.jsonl", tmp_path / "out.jsonl.progress"
    write_results(path, 1)
    before = path.read_bytes()
    with pytest.raises(ConfigError, match="input has changed"):
        write_results(path, digest="b")
    with pytest.raises(ConfigError, match="another seed"):
        write_results(path, settings={"seed": 1})
    with Results(path, 9) as running, pytest.raises(ConfigError, match="Another batch"):
        running.open("a", {}, overwrite=False)
        write_results(path, overwrite=True)
    for content, cause in (('{"version": 2, "settings": 1}', "version 2"), ("{", "damaged")):
        progress.write_text(content)
        with pytest.raises(ConfigError, match=cause):
            write_results(path)
    progress.unlink()
    with pytest.raises(ConfigError, match="--overwrite"):
        write_results(path)
    assert path.read_bytes() == before
    assert write_results(path, overwrite=True) == []


@pytest.mark.parametrize("cache", [{"dtype": "int8"}, {"max_attention_window": [8]}], ids=str)
def test_a_cache_that_changes_results_resumes_only_its_own(tmp_path, cache):
    (tmp_path / "in.txt").write_text("a")
    source, output = InputFile.inspect(tmp_path / "in.txt"), tmp_path / "out.jsonl"

    def resume(**cache):
        config = EngineConfig(model="m", kv_cache_config=KvCacheConfig(**cache))
        batch = Batch(config=config, source=source, output=output, defaults=RowDefaults())
        with Results(output, 1) as results:
            results.open("", batch.settings(), overwrite=False)
            results.add({"line": 1, "error": None})

    resume(**cache)
    resume(**cache)
    with pytest.raises(ConfigError, match=r"another (kv_cache_dtype|max_attention_window_size)"):
        resume()
