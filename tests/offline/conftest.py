import pytest

from tests.tiny import save_tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("offline") / "model")


@pytest.fixture(scope="session")
def other_weights(model):
    from safetensors.numpy import load_file

    return {name: tensor[::-1].copy() for name, tensor in load_file(model / "model.safetensors").items()}
