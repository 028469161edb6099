"""Choosing the CPU back end, its threads, and what XLA does around its kernels."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from jetstream_pt import kernels
from jetstream_pt.config import EngineConfig
from jetstream_pt.kernels.cpu import library
from tests.kernels.harness import BF16, best_native, jit, make_matrix, make_spans, make_target, normal


def test_the_tuned_kernels_are_built_and_chosen():
    assert kernels.pick_target(jax.devices()[:1], EngineConfig(model_id="m")).backend.name == "cpu"


@pytest.mark.parametrize(("choice", "reason"), [("auto", r"Install a C++17 compiler"), ("reference", "--kernels")])
def test_the_slow_path_is_announced(choice, reason, monkeypatch, caplog):
    monkeypatch.setattr(library, "best", lambda: None)
    target = kernels.pick_target(jax.devices()[:1], EngineConfig(model_id="m", kernels=choice))
    assert target.backend.name == "reference"
    assert "slow path" in caplog.text
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 6),
        ({"fs/cgroup/cpu.max": "max 100000"}, 6),
        ({"fs/cgroup/cpu.max": "250000 100000"}, 3),
        ({"fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 6),
        ({"fs/cgroup/cpu/cpu.cfs_quota_us": "50000", "fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 1),
        ({f"devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 3},{i % 3 + 3}" for i in range(6)}, 3),
    ],
)
def test_usable_cores(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert library.usable_cores(tmp_path) == cores


@best_native
def test_more_callers_than_the_pool_has_room_for(backend):
    native, rng = make_target(backend).backend.library, np.random.default_rng(0)
    inputs = [[normal(rng, 64, 1000), np.array(64, np.int32)] for _ in range(12)]

    def run(arrays):
        out = np.empty_like(arrays[0])
        native.run("soft_cap", [out], arrays, [2.0])
        return out.tobytes()

    native.set_threads(1)
    expected = [run(arrays) for arrays in inputs]
    native.set_threads(4)
    with ThreadPoolExecutor(12) as callers:
        assert list(callers.map(run, inputs * 20)) == expected * 20


@best_native
def test_denormals_are_flushed_on_every_thread(backend):
    target = make_target(backend)
    target.backend.library.set_threads(4)
    gate, up = np.full((64, 8192), 1e-20, np.float32), np.full((64, 8192), 1e-20, np.float32)
    out = np.ones_like(up)
    target.backend.library.run("gate", [out], [gate, up, np.array(64, np.int32)], [0, 0, 0])
    assert not out.any()
    assert (gate * up).all()  # The caller's own arithmetic is as it was.


@best_native
@pytest.mark.parametrize("devices", [1, 2])
def test_a_scan_copies_neither_the_pool_nor_a_layer_of_weights(backend, devices):
    rng, target = np.random.default_rng(1), make_target(backend, BF16, devices)
    matrix, _, _ = make_matrix(target, rng, 3, 512, 512, "out")
    pool = kernels.abstract_pool(target, 3, 8, 64, 16, 200, False)
    spans = make_spans([(0, 0, 2)], np.int32([[1]]), 16, 2)

    def step(pool, matrix, spans, x):
        def layer(index, state):
            (y,) = kernels.linear(target, state[0], [matrix], index, spans.num_tokens)
            return kernels.attention(target, y, y, y, state[1], index, spans, kernels.Scoring(1.0))

        return jax.lax.fori_loop(0, 3, layer, (x, pool))

    memory = jax.jit(step, donate_argnums=0).lower(pool, matrix, spans, normal(rng, 2, 512)).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2 * pool.arrays["kv"].size // devices
    assert memory.temp_size_in_bytes < matrix.values.nbytes / 3 / devices / 4


@best_native
def test_an_unknown_kernel_and_a_missing_argument_are_refused(backend):
    target = make_target(backend)
    with pytest.raises(ValueError, match="nothing: no such kernel"):
        target.backend.library.run("nothing", [], [])
    with pytest.raises(ValueError, match="gate: input 0 is missing"):
        target.backend.library.run("gate", [], [])
    with pytest.raises(Exception, match="norm of width 3 does not divide rows of 8"):
        norm = kernels.Norm(np.ones((1, 3), np.float32), 1.0)
        jax.block_until_ready(jit(kernels.rms_norm, target)(np.ones((1, 8), np.float32), norm, 0, 1))


@pytest.mark.parametrize("activations", [False, True])
def test_int8_activations_bring_an_int16_pool_on_x86(activations):
    config = EngineConfig(model_id="any", quantize_weights=True, quantize_activation=activations)
    target = kernels.pick_target(jax.devices()[:1], config)
    integers = activations and target.backend.library.instruction_set.startswith("avx")
    assert kernels.abstract_pool(target, 1, 1, 16, 16, 2, False).arrays["kv"].dtype == ("i2" if integers else "u2")
    assert kernels.abstract_pool(target, 1, 1, 16, 16, 2, True).arrays["kv"].dtype == np.int8
