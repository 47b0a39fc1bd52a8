"""One server with mutual TLS and short limits on waiting, stalling and hanging."""

import contextlib
import json
import socket
import ssl
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest
import tritonclient.grpc as grpcclient
import trustme
from tritonclient.utils import InferenceServerException

from stoker.server.listener import tls_context
from stoker.server.router import start
from stoker.server.settings import Tls
from stoker.server.triton.grpc import _credentials
from tests.support.commands import stoker
from tests.support.folders import edit_json
from tests.support.servers import wait_for
from tests.support.tritonserver import TritonServer, save_counting_model


def opener(context=None):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    return urllib.request.build_opener(*handlers)


ENDLESS = {"prompt": "w1", "max_tokens": 60000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    authority, folder = trustme.CA(), tmp_path_factory.mktemp("tls")
    root, both = str(folder / "root.pem"), str(folder / "both.pem")
    authority.cert_pem.write_to_path(root)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both)
    return root, both


@pytest.fixture(scope="module")
def server(pems, tmp_path_factory):
    root, both = pems
    flags = ("--ssl-certfile", both, "--ssl-ca-certs", root, "--max-step-seconds", "2")
    flags += ("--max-stall-seconds", "0.5", "--max-queue-seconds", "1", "--max-batch-size", "1")
    model = save_counting_model(tmp_path_factory.mktemp("tls") / "model")
    edit_json(model / "config.json", max_position_embeddings=2**16)
    with TritonServer(model, *flags) as server:
        server.tls = ssl.create_default_context(cafile=root)
        server.tls.load_cert_chain(both)
        server.opener = opener(server.tls)
        yield server


@pytest.mark.parametrize(
    ("encoding", "indent"), [("utf-8-sig", ""), ("utf-16", ""), ("ascii", " ")]
)
def test_a_pem_works_however_it_was_saved(encoding, indent, pems, tmp_path, monkeypatch):
    def saved(name, *texts):
        lines = ([indent + line for line in text.splitlines()] for text in texts)
        (tmp_path / name).write_bytes(b"".join("\r\n".join(x).encode(encoding) for x in lines))
        return str(tmp_path / name)

    root, both = (Path(each).read_text() for each in pems)
    key, mark, certificate = both.partition("-----BEGIN CERTIFICATE")
    roots = saved("roots", trustme.CA().cert_pem.bytes().decode(), root)
    tls = Tls(saved("certificate", mark + certificate), saved("key", key), roots)
    assert len(tls_context(tls).get_ca_certs()) == 2

    listener = grpc.server(ThreadPoolExecutor(1))
    port = listener.add_secure_port("127.0.0.1:0", _credentials(tls))
    listener.start()
    try:
        client = grpc.ssl_channel_credentials(root.encode(), both.encode(), both.encode())
        with grpc.secure_channel(f"127.0.0.1:{port}", client) as channel:
            grpc.channel_ready_future(channel).result(30)
    finally:
        listener.stop(0).wait()

    def serve_router(options, router, defaults):
        trusted.extend(ssl.create_default_context(cafile=router.root_certificates).get_ca_certs())

    trusted = []
    monkeypatch.setenv("STOKER_LOG_FORMAT", "text")  # So that it is put back.
    monkeypatch.setattr(start, "serve_router", serve_router)
    stoker("route", "--worker", "a:1", "--worker-ca-certs", roots)
    assert len(trusted) == 2


def test_clients_need_a_certificate(server, pems):
    root, both = pems
    with pytest.raises(OSError):
        opener(ssl.create_default_context(cafile=root)).open(f"{server.url}/health")
    assert server.generate("ensemble", text_input="w1", max_tokens=1)["text_output"][-2:] == "w2"
    secure = {"url": server.grpc_target, "ssl": True, "root_certificates": root}
    with pytest.raises(InferenceServerException):
        grpcclient.InferenceServerClient(**secure).get_server_metadata(client_timeout=10)
    client = grpcclient.InferenceServerClient(**secure, private_key=both, certificate_chain=both)
    assert client.get_server_metadata().name == "stoker"


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
def test_a_stalled_reader_is_dropped_long_before_the_kernels_buffer_is_full(server):
    plain, body = socket.socket(), json.dumps(ENDLESS)
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    plain.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with server.tls.wrap_socket(plain, server_hostname="127.0.0.1") as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_for(lambda: server.scrape()("stoker_requests_total", outcome="cancelled"), 60)
    assert server.scrape()("stoker_output_tokens_total") < 8000  # Two megabytes of events.


def test_a_request_that_waits_too_long_is_refused_even_as_a_stream(server):
    running = server.opener.open(f"{server.url}/v1/completions", json.dumps(ENDLESS).encode())
    with running, ThreadPoolExecutor(3) as pool:
        asks = [("/v1/completions", ENDLESS), ("/v1/completions", ENDLESS | {"stream": False})]
        asks.append(("/v2/models/ensemble/generate", {"text_input": "w1", "max_tokens": 1}))
        replies = [pool.submit(server.fetch, *each) for each in asks]
        while not all(reply.done() for reply in replies):
            assert running.read(1000)
    statuses = [(x.result()[0], x.result()[1]["Retry-After"]) for x in replies]
    assert statuses == [(429, "1"), (429, "1"), (503, "1")]


def test_a_hung_engine_fails_liveness_and_is_replaced(server):
    def probe(path):
        try:
            return opener().open(server.metrics_url.replace("/metrics", path)).status
        except urllib.error.HTTPError as error:
            return error.status

    (engine,) = server.engines()
    engine.suspend()
    try:
        wait_for(lambda: probe("/health/live") == 503)
        wait_for(lambda: "no progress for 2 seconds, and was killed" in server.log)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            engine.resume()
    wait_for(lambda: probe("/health") == 200, 100)
    assert probe("/health/live") == 200 and engine not in server.engines()
    assert server.generate("ensemble", text_input="w1", max_tokens=1)["text_output"][-2:] == "w2"
