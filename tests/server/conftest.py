import pytest

from tests.support.servers import Server


@pytest.fixture(scope="session")
def scripted_server(scripted):
    flags = ("--served-model-name", "m", "--max-seq-len", "4096", "--tokens-per-block", "8")
    with Server(scripted, *flags, "--kv-cache-max-tokens", "16384") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def openai_client(scripted_server):
    with scripted_server.client() as client:
        yield client


@pytest.fixture(scope="session")
def anthropic_client(scripted_server):
    with scripted_server.anthropic_client() as client:
        yield client
