import pytest

from tests.support import start_llm
from tests.tiny import save_tiny_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def llm(folder):
    with start_llm(folder, max_cache_length=128, token_buckets="1,4,16,32") as llm:
        yield llm
