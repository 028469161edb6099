import pytest

from tests.serving.support import ENGINE_FLAGS, Brake, ThreadedServer
from tests.support import start_service, wait_until
from tests.tiny import save_tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("served") / "tiny-llama")


@pytest.fixture(scope="session")
def service(model):
    with start_service(model, **ENGINE_FLAGS) as service:
        yield service


@pytest.fixture(scope="session")
def shared_server(service):
    with ThreadedServer(service) as server:
        yield server


@pytest.fixture
def server(shared_server, service):
    """Whatever a test does, it must leave no request behind, and a plain one must still succeed."""
    yield shared_server
    wait_until(lambda: not (shared_server.orchestrator.open_requests or service.stats().pages_in_use))
    assert shared_server.decode(max_tokens=1)[-1].usage.completion_tokens == 1


@pytest.fixture
def brake(service):
    brake = Brake(service.replicas[0].engine)
    yield brake
    brake.release()
