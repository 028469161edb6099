import contextlib
import importlib
import json
import re
import resource

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.numpy import load_file

from tests.tiny import save_tiny_model

META_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    r"self_attn\.(.)_proj": r"attention.w\1",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "model.": "",
}


@pytest.fixture
def llama(tmp_path):
    return save_tiny_model(tmp_path / "llama")


@pytest.fixture
def meta_tensors():
    """A Hugging Face folder's tensors under Meta's names, with rope pairs in adjacent rows."""

    def convert(folder):
        head_dim = json.loads((folder / "config.json").read_text())["head_dim"]
        tensors = {}
        for name, array in load_file(folder / "model.safetensors").items():
            for old, new in META_NAMES.items():
                name = re.sub(old, new, name)
            if ".wq." in name or ".wk." in name:
                original, array = array, np.empty_like(array)
                for row in range(len(array)):
                    head, i = divmod(row, head_dim)
                    array[head * head_dim + 2 * (i % (head_dim // 2)) + i // (head_dim // 2)] = original[row]
            tensors[name] = array
        return tensors

    return convert


@pytest.fixture
def full_disk(monkeypatch):
    """Within it, a write fails once its file holds 100 kB."""
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # Python 3.11 would keep a cut .pyc file.

    @contextlib.contextmanager
    def limited():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return limited


@pytest.fixture
def bucket(monkeypatch):
    """Puts gs:// in memory."""

    class Bucket(MemoryFileSystem):
        protocol = "gs"
        cachable = False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

    Bucket.store, Bucket.pseudo_dirs = {}, [""]
    monkeypatch.setitem(importlib.import_module("fsspec.registry")._registry, "gs", Bucket)
    return Bucket()
