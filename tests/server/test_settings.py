"""Files of settings and of tenants, STOKER_* variables, and hosts that a server answers to."""

import dataclasses
import logging
import re
from types import SimpleNamespace

import pytest
import yaml
from typer.testing import CliRunner

from stoker.cli.main import app
from stoker.core.config import EngineConfig
from stoker.core.errors import StokerError
from stoker.core.logs import set_log_format, show_logs
from stoker.protocols.fields import decode_object
from stoker.protocols.refusals import ForbiddenError
from stoker.server import supervisor
from stoker.server.access.keys import digest_of
from stoker.server.access.origins import Origins
from stoker.server.access.tenants_file import read_keys
from stoker.server.repository import model_yaml
from stoker.server.router import start
from stoker.server.settings import AccessOptions, ServerOptions, Tenant, Tls


@pytest.fixture
def settle(monkeypatch, tmp_path):
    """What `stoker serve` would start with."""
    started = []
    monkeypatch.setenv("STOKER_LOG_FORMAT", "text")  # So that it is put back.
    monkeypatch.setattr(supervisor, "serve_model", lambda *given, **_: started.append(given))

    def settle(text, *flags, **variables):
        (tmp_path / "s.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        arguments = ["serve", "--config", str(tmp_path / "s.yaml"), *flags]
        result = CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return started.pop()

    return settle


def test_a_flag_beats_a_variable_and_that_the_file(settle):
    text = (
        "model: a/b\nport: 1\nmax_batch_size: 1\nmax-seq-len: 10\ndisable_overlap_scheduler: true"
    )
    config, options = settle(text, "--port", "3", STOKER_PORT="2", STOKER_MAX_BATCH_SIZE="2")
    assert (options.http.port, config.max_batch_size, config.max_seq_len) == (3, 2, 10)
    assert config.model == "a/b" and config.disable_overlap_scheduler
    assert settle(text, STOKER_MODEL="c/d")[0].model == "c/d"


def test_trtllm_serves_file_works_however_it_was_saved(settle):
    text = (
        "backend: pytorch\ntensor_parallel_size: 1\nenable_chunked_prefill: False\n"
        "cuda_graph_config:\n  enable_padding: true\nkv_cache_config:\n  dtype: fp8\n"
        "  enable_block_reuse: no\n  free_gpu_memory_fraction: '0.8'\nlora:\n  sql: ./x\n"
        "speculative_config:\n  decoding_type: DraftTarget\n  speculative_model_dir: a/c\n"
    )
    config, options = clean = settle(text, "a/b")
    cache = config.kv_cache_config
    assert (cache.dtype, cache.enable_block_reuse, cache.free_gpu_memory_fraction) == (
        "fp8",
        False,
        0.8,
    )
    assert config.speculative_config.mode == "draft_target" and not config.enable_chunked_prefill
    assert config.lora_config and options.adapters.folders == {"sql": "./x"}
    assert settle(text.replace("  ", "\t").replace("\n", "\r\n").encode("utf-16"), "a/b") == clean


@pytest.mark.parametrize(
    ("text", "variables", "message"),
    [
        ("max_bach_size: 1", {}, "Did you mean max_batch_size"),
        ("kv_cache_config: {max_token: 9}", {}, "Did you mean kv_cache_config.max_tokens"),
        ("speculative_config: {is_public_pol: no}", {}, "mean speculative_config.is_public_pool"),
        ("speculative_config: {max_draft_len: 4, max_draft_size: 2}", {}, "^(?!.*max_draft_len)"),
        ("speculative_config: {decoding_type: NGram, modes: 2}", {}, "^(?!.*Did you mean)"),
        ("max_batch_size: 1\nmax_bach_size: 1", {}, "^(?!.*mean max_batch_size)"),
        ("speculative_config: {mode: ngram, max_ngram_size: x}", {}, "max_ngram_size must be"),
        ("speculative_config: {is_public_pool: no, shares_outputs: no}", {}, "twice"),
        ("port: 1\nport: 2", {}, "line 2.*set twice"),
        ("context_parallel_size: 2", {}, "no use for the key"),
        ("gpu-memory-utilization: 0.9", {}, "Use --free-gpu-memory-fraction"),
        ("enable_expert_parallel: true", {}, "Use --ep-size"),
        ("api_key:", {}, "leave the server open"),
        ("api_key: []", {}, "leave the server open"),
        ("lora: [x]", {}, "NAME=PATH"),
        ("", {"STOKER_API_KEY": ""}, "leave the server open"),
        ("", {"STOKER_HTTP_PORT": "1"}, "Did you mean STOKER_PORT"),
        ("", {"STOKER_APIKEY": "k"}, "Did you mean STOKER_API_KEY"),
    ],
)
def test_a_mistake_in_the_settings_is_named(settle, text, variables, message):
    with pytest.raises(StokerError, match=message):
        settle(text, "a/b", **variables)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tenants: {a: {keys: s3cret, tokens_per_min: 5}}", "Did you mean tokens_per_minute"),
        ("tenants: {a: {s3cret: }}", "not known"),
        ("tenants: {a: {keys: s3cret}, b: {keys: [s3cret]}}", "the same key"),
        ("tenants: {a: {keys: s3cret, weight: 0}}", "weight"),
        ("tenants: {a: {keys: s3cret and more}}", "no spaces"),
        ("tenants: {a: {keys: *s3cret}}", "not valid YAML"),
        ("", "must have `tenants:`"),
    ],
)
def test_a_mistake_among_the_tenants_is_named_without_a_key(tmp_path, text, message):
    (tmp_path / "t.yaml").write_text(text)
    with pytest.raises(StokerError, match=message) as caught:
        read_keys(tmp_path / "t.yaml", [], [])
    assert "s3cret" not in str(caught.value)


_BOTH = ("api_key", "admin_key", "tenants", "ssl_certfile", "ssl_ca_certs", "allowed_hosts")
_SERVE_ONLY = ("verify_key", "grpc_use_ssl", "grpc_use_ssl_mutual")
_SERVE_ONLY += ("http_restricted_api", "grpc_restricted_protocol")


@pytest.mark.parametrize(
    ("command", "names"),
    [("serve a/b", _BOTH + _SERVE_ONLY), ("route --worker a:1", (*_BOTH, "worker_ca_certs"))],
)
def test_no_protection_is_turned_off_by_an_empty_value(command, names, monkeypatch, tmp_path):
    monkeypatch.setenv("STOKER_LOG_FORMAT", "text")
    monkeypatch.setattr(supervisor, "serve_model", lambda *_, **__: None)
    monkeypatch.setattr(start, "serve_router", lambda *_: None)

    def refusal(*flags, **variables):
        return str(CliRunner().invoke(app, [*command.split(), *flags], env=variables).exception)

    for name in names:
        flag, variable = "--" + name.replace("_", "-"), f"STOKER_{name.upper()}"
        (path := tmp_path / "s.yaml").write_text(f"{name}:")
        assert f"{name} in {path} is empty" in refusal("--config", str(path))
        assert f"{variable} is empty" in refusal(**{variable: ""})
        assert f"{flag} is empty" in refusal(flag, "")
    for variable in ("STOKER_CONFIG", "STOKER_KV_TRANSFER_KEY"):
        assert f"{variable} is empty" in refusal(**{variable: ""})


def test_grpc_checks_clients_even_with_a_certificate_of_its_own(settle):
    text = "ssl_certfile: a\nssl_ca_certs: ca\ngrpc_port: 1\ngrpc_use_ssl: true\n"
    text += "grpc_server_cert: b\ngrpc_server_key: c\ngrpc_root_cert: own"
    assert settle(text, "a/b")[1].grpc_tls == Tls("b", "c", "ca")
    assert settle(text, "a/b", "--grpc-use-ssl-mutual=true")[1].grpc_tls == Tls("b", "c", "own")


def test_sections_take_what_they_do_in_model_yaml(settle, tmp_path):
    texts = [
        "speculative_config: {decoding_type: NGram, max_draft_len: 4, max_matching_ngram_size: 2,"
        " is_public_pool: false}",
        "speculative_config: {mode: medusa, draft_model: a/c, max_ngram_size: 2, tree_width: 2,"
        " shares_outputs: no, tree_paths: [[0], [0, 1]], max_tree_size: 5}",
        "speculative_config: {decoding_type: MTP, num_nextn_predict_layers: 3, relaxed_topk: 10}",
        "speculative_config: {decoding_type: Eagle, speculative_model: a/c, eagle_choices: [[0]]}",
        "speculative_config: {draft_model: a/c, medusa_choices: [[0]], max_total_draft_tokens: 5}",
        "speculative_config: {mode: lookahead, max_window_size: 3, max_verification_set_size: 2}",
        "speculative_config: {speculative_model_dir: a/c}\nlora_config: {host_cache_bytes: 9}",
        "speculative_config: {speculative_model: a/c}\nuse_cuda_graph: true",
        "lora_config: {max_lora_rank: 8, max_loras: 2, lora_target_modules: [q_proj, v_proj]}",
        "scheduler_config: {capacity_scheduler_policy: GUARANTEED_NO_EVICT}",
        "kv_cache_config: {enable_block_reuse: true, max_tokens: 99, tokens_per_block: 8,"
        " free_gpu_memory_fraction: 0.5, dtype: fp8, max_attention_window: [64, 32],"
        " sink_token_length: 4, host_cache_size: 9, enable_partial_reuse: true}",
    ]
    covered = set()
    for text in texts:
        (tmp_path / "model.yaml").write_text(text)
        arguments = model_yaml.read_model_yaml(tmp_path)
        expected = model_yaml.apply_arguments(EngineConfig(model="a/b"), arguments, [])
        assert settle(text, "a/b")[0] == expected
        sections = (x for x in yaml.safe_load(text).items() if isinstance(x[1], dict))
        covered |= {f"{section}.{key}" for section, keys in sections for key in keys}
    assert covered >= model_yaml.section_keys().keys()
    drafting = settle(texts[0], "a/b", "--max-draft-len", "3")[0].speculative_config
    assert dataclasses.astuple(drafting)[:5] == ("ngram", None, 3, 2, False)


def test_a_router_reads_settings_and_names_mistakes_too(monkeypatch, tmp_path):
    started = []
    monkeypatch.setattr(start, "serve_router", lambda *given: started.append(given))
    (tmp_path / "r.yaml").write_text("worker: [a:1, b:2]\napi_key: k\nmax-queue-size: 9")
    arguments = ["route", "--config", str(tmp_path / "r.yaml")]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    ((options, router, _),) = started
    assert list(router.workers) == ["http://a:1", "http://b:2"]
    assert options.access.tenants and options.limits.max_queue_size == 9
    for variables, message in [
        ({"STOKER_API_KEYS": "k"}, "Did you mean STOKER_API_KEY?"),
        ({"STOKER_API_KEY": ""}, "would leave the server open"),
    ]:
        result = CliRunner().invoke(app, ["route", "--worker", "a:1"], env=variables)
        assert message in str(result.exception)


def test_a_body_may_have_128_levels():
    def nested(depth):
        return (
            b'{"a": [0, ' * (depth // 2)
            + b"[]" * (depth % 2)
            + b"1" * (1 - depth % 2)
            + b"]}" * (depth // 2)
        )

    assert decode_object(b'{"text": "[", "b": ' + nested(127) + b"}")
    with pytest.raises(StokerError, match="128 levels"):
        decode_object(nested(129))


def test_keys_stay_as_they_were_written(tmp_path):
    (tmp_path / "t.yaml").write_text("tenants:\n  no:\n    keys: [0o17, 1e3, true]")
    (tenant,), _ = read_keys(tmp_path / "t.yaml", [], [])
    assert (tenant.name, tenant.key_digests) == (
        "no",
        list(map(digest_of, ["0o17", "1e3", "true"])),
    )


def test_a_page_cannot_point_its_own_name_at_loopback():
    options = AccessOptions(allowed_hosts=["proxy.example"])
    origins = Origins(options, is_on_loopback=True, needs_keys=False)
    for host in ("localhost:80", "127.0.0.1", "[::1]:8000", "Proxy.example:443"):
        origins.check({"Host": host, "Origin": f"http://{host}"})
    with pytest.raises(ForbiddenError, match="--allowed-hosts"):
        Origins(AccessOptions(), is_on_loopback=True, needs_keys=False).check({"Host": "a.example"})


@pytest.mark.parametrize(
    ("host", "tenants", "warns"),
    [("0.0.0.0", [], True), ("0.0.0.0", [Tenant(name="a")], False), ("::1", [], False)],
)
def test_a_port_that_anyone_may_use_is_warned_of(host, tenants, warns, caplog):
    options = ServerOptions(http=None, access=AccessOptions(tenants=tenants))
    supervisor._warn_if_open(options, None, SimpleNamespace(getsockname=lambda: (host, 8001)))
    assert ("Whoever reaches 0.0.0.0:8001" in caplog.text) == warns


def test_text_lines_can_begin_with_the_time(monkeypatch, capsys):
    monkeypatch.setenv("STOKER_LOG_FORMAT", "text")
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    set_log_format("ISO8601")
    show_logs()
    logging.getLogger("stoker").warning("Late.")
    assert re.fullmatch(r"[\d-]+T[\d:.]+\+00:00 stoker: warning: Late.\n", capsys.readouterr().err)
