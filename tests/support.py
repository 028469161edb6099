"""Engines for tests."""

import jax

from jetstream_pt.config import EngineConfig
from jetstream_pt.engine.service import Service
from jetstream_pt.offline.llm import LLM

# Few buckets, since compiling them is most of a test's time.
SMALL = {"bf16_enable": False, "batch_size": 4, "token_buckets": "4,32", "internal_jax_compilation_cache_dir": ""}


def start_service(model, devices=1, **flags):
    return Service(EngineConfig(model_id=str(model), **{**SMALL, **flags}), jax.devices()[:devices])


def start_llm(model, devices=1, **flags):
    return LLM(model, devices=jax.devices()[:devices], **{**SMALL, **flags})
