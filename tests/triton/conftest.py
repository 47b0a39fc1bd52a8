import pytest
import tritonclient.grpc as grpcclient


@pytest.fixture
def client(server):
    with grpcclient.InferenceServerClient(server.grpc_target) as client:
        yield client
