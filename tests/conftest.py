import os
import tempfile

import pytest

# Before JAX is imported: eight simulated devices, and never a search for a TPU.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault(
    "OMP_NUM_THREADS", "1"
)  # Beside any other work, torch's spinning threads slow it many times over.

# Tests start many engines of the same shapes; this compiles each shape once in a run, subprocesses included.
_compile_cache = tempfile.TemporaryDirectory(prefix="jetstream-tests-")
os.environ.setdefault("TEST_COMPILE_CACHE", _compile_cache.name)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny Llama."""
    from tests.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def llm(folder):
    """That model on one device, with nothing special about it: what other arrangements are compared with."""
    from tests.support import start_llm

    with start_llm(folder, max_cache_length=128, token_buckets="1,4,16,32") as llm:
        yield llm
