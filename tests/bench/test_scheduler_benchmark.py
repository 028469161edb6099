"""The benchmark replaces the engine's programs with stand-ins, which must keep up with the engine."""

import jax
import pytest

from benchmarks import benchmark_scheduler
from jetstream_pt import kernels
from jetstream_pt.config import EngineConfig
from jetstream_pt.sampling import SamplerSet


@pytest.mark.parametrize("profile", benchmark_scheduler.PROFILES)
def test_the_stand_in_engine_fills_its_buckets(profile):
    config = EngineConfig(model_name="llama-2")
    target = kernels.pick_target(jax.devices()[:1], config)
    samplers = SamplerSet(config, benchmark_scheduler.VOCAB_SIZE, {}, target)
    engine = benchmark_scheduler.stand_in_engine(profile, samplers)
    assert 90 < benchmark_scheduler.run(engine, samplers, backlog=50, median_answer=5, steps=40)["fill"] <= 100
