"""Mutual TLS on HTTP and gRPC, and the probes that stay plain on the metrics port."""

import ssl
import urllib.request

import pytest
import tritonclient.grpc as grpcclient
import trustme
from tritonclient.utils import InferenceServerException

from tests.support.servers import wait_for
from tests.support.tritonserver import TritonServer, save_counting_model


def opener(context=None):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    return urllib.request.build_opener(*handlers)


def test_clients_need_a_certificate_and_a_stuck_engine_fails_liveness(tmp_path):
    authority = trustme.CA()
    root, both = str(tmp_path / "root.pem"), str(tmp_path / "both.pem")
    authority.cert_pem.write_to_path(root)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both)
    flags = ("--ssl-certfile", both, "--ssl-ca-certs", root, "--max-step-seconds", "2")
    with TritonServer(save_counting_model(tmp_path / "model"), *flags) as server:
        context = ssl.create_default_context(cafile=root)
        server.opener = opener(context)
        with pytest.raises(OSError):
            server.fetch("/health")
        context.load_cert_chain(both)
        assert (
            server.generate("ensemble", text_input="w1", max_tokens=1)["text_output"][-2:] == "w2"
        )

        secure = {"url": server.grpc_target, "ssl": True, "root_certificates": root}
        with pytest.raises(InferenceServerException):
            grpcclient.InferenceServerClient(**secure).get_server_metadata(client_timeout=10)
        client = grpcclient.InferenceServerClient(
            **secure, private_key=both, certificate_chain=both
        )
        assert client.get_server_metadata().name == "stoker"

        server.url = server.metrics_url.removesuffix("/metrics")
        (engine,) = server.engines()
        engine.suspend()
        try:
            assert wait_for(lambda: "no progress" in server.fetch("/health/live")[2])
            assert not client.is_server_live() and not client.is_server_ready()
        finally:
            engine.resume()
        assert wait_for(lambda: server.fetch("/health/live")[0] == 200)
