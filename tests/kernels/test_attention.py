from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest

from jetstream_pt import kernels
from jetstream_pt.errors import ConfigError
from tests.kernels.harness import (
    BF16,
    best_native,
    every_backend,
    every_native,
    jit,
    make_pool,
    make_spans,
    make_target,
    normal,
    through_int8,
)

LENGTHS = (530, 37, 1)
BUCKET = 96


@dataclass(frozen=True)
class Case:
    kv_heads: int
    group: int
    head_dim: int
    rotary: int
    dtype: type = np.float32
    quantized: bool = False
    window: int | None = None
    soft_cap: float | None = None
    devices: int = 1
    sinks: tuple[float, ...] | None = None
    chunked: bool = False
    latent: bool = False
    integers: bool = False


CASES = {
    "float32": Case(2, 3, 64, 64),
    "bf16-window-cap": Case(1, 7, 80, 0, BF16, window=100, soft_cap=3.0),
    "bf16-odd-head-odd-chunks": Case(2, 3, 21, 6, BF16, window=37, sinks=(0.5, -1.0, 0.0) * 2, chunked=True),
    "int8-window": Case(2, 1, 22, 0, quantized=True, window=300),
    "sharded-partial-rope": Case(2, 2, 10, 6, devices=2, window=1),
    "many-queries": Case(1, 29, 16, 16),
    "sinks-chunks": Case(
        2, 2, 8, 8, window=100, soft_cap=2.0, devices=2, sinks=(3.0, -np.inf, 0.5, -1.0), chunked=True
    ),
    "latent": Case(1, 6, 40, 8, latent=True),
    "int16": Case(2, 3, 64, 8, BF16, integers=True),
    "int16-odd-window-cap": Case(2, 7, 21, 6, BF16, window=37, soft_cap=3.0, sinks=(0.5, -1.0) * 7, integers=True),
    "int16-latent": Case(1, 5, 144, 0, BF16, latent=True, integers=True),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


class Run:
    """Three sequences, fed through a pool in random pieces."""

    def __init__(self, backend, case):
        rng = np.random.default_rng(0)
        self.case, self.target = case, make_target(backend, case.dtype, case.devices)
        integers = case.integers and backend != "reference"
        if integers:
            self.target = replace(self.target, backend=replace(self.target.backend, integer_attention=True))
        widths = [heads * case.head_dim for heads in (case.kv_heads * case.group, case.kv_heads, case.kv_heads)]
        self.qkv = [[normal(rng, length, width) for width in widths] for length in LENGTHS]
        self.frequencies = np.float32(0.7) ** np.arange(case.rotary // 2, dtype=np.float32)
        self.scoring = kernels.Scoring(case.head_dim**-0.5, case.window, case.soft_cap, case.chunked)
        self.step = jax.jit(self.attend, donate_argnums=0)
        # With 16-bit dot products, the queries and the softmax's weights are rounded too.
        native_bf16 = case.dtype == BF16 and backend != "reference" and not integers
        self.halves = native_bf16 and self.target.backend._pair(np.uint16) == 2
        self.rounding = 2**-9 if integers else 2**-8 if self.halves else 0
        self.floor = 2**-12 if integers else 1e-5  # Half of an int16 pool's step, for elements below 8.

    def attend(self, pool, spans, *qkv):
        rotation = kernels.rotation(self.target, spans.positions, self.frequencies, 1.1) if self.case.rotary else None
        sinks = self.case.sinks and np.float32(self.case.sinks)
        qkv = (*qkv[:2], None) if self.case.latent else qkv
        return kernels.attention(self.target, *qkv, pool, 1, spans, self.scoring, rotation, sinks)

    def feed(self, seed, page_size=16):
        rng, case, width = np.random.default_rng(seed), self.case, -(-max(LENGTHS) // page_size)
        pool = make_pool(
            self.target, 2, case.kv_heads, case.head_dim, page_size, 3 * width + 1, case.quantized, case.latent
        )
        # Fill every page with NaN, as a failed request could leave it.
        table = 1 + rng.permutation(3 * width).astype(np.int32).reshape(3, width)
        for sequence, length in enumerate(LENGTHS):
            for start in range(0, length, BUCKET):
                spans = make_spans(
                    [(sequence, start, min(BUCKET, width * page_size - start))], table, page_size, BUCKET
                )
                _, pool = self.step(pool, spans, *(np.full((BUCKET, x.shape[1]), np.nan, "f") for x in self.qkv[0]))
        done, results = [0, 0, 0], [[], [], []]
        while tuple(done) != LENGTHS:
            sizes = rng.choice([0, 1, 1, 5, 32], 3) + np.array([rng.choice([0, 27]), 0, 0])
            pieces = [(i, done[i], min(sizes[i], LENGTHS[i] - done[i], 32)) for i in rng.permutation(3)]
            pieces = [piece for piece in pieces if piece[2]]
            inputs = [np.full((BUCKET, x.shape[1]), np.nan, np.float32) for x in self.qkv[0]]
            spans = make_spans(pieces, table, page_size, BUCKET)
            for at, (i, start, count) in zip(spans.starts, pieces, strict=False):
                for padded, x in zip(inputs, self.qkv[i], strict=True):
                    padded[at : at + count] = x[start : start + count]
            out, pool = self.step(pool, spans, *inputs)
            for at, (i, _, count) in zip(spans.starts, pieces, strict=False):
                results[i].append(np.asarray(out)[at : at + count])
                done[i] += count
        return np.concatenate([part for parts in results for part in parts])

    def expected(self, q, k, v):
        """The result, and the error allowed in each of its elements."""
        case, length, half = self.case, len(q), self.case.rotary // 2
        q, k, v = (x.reshape(length, -1, case.head_dim).copy() for x in (q, k, v))
        at = np.arange(length)
        turn = 1.1 * np.exp(1j * (at.astype(np.float32)[:, None, None] * self.frequencies).astype(np.float64))
        for x in (q, k):
            turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * turn
            x[..., :half], x[..., half : 2 * half] = turned.real, turned.imag
        k, v = (through_int8(x) if case.quantized else x.astype(case.dtype) for x in (k, k if case.latent else v))
        k, v = (np.repeat(x.astype(np.float64), case.group, 1) for x in (k, v))
        q = q.astype(BF16).astype(np.float64) if self.halves else q
        scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * self.scoring.scale
        if case.soft_cap:
            scores = case.soft_cap * np.tanh(scores / case.soft_cap)
        age = at[:, None] - at
        near = at[:, None] // case.window == at // case.window if case.chunked else age < (case.window or length)
        weights = np.exp(scores) * ((age >= 0) & near)
        sunk = np.exp(case.sinks)[:, None, None] if case.sinks else 0
        weights /= weights.sum(-1, keepdims=True) + sunk
        out, size = ((weights @ x.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(length, -1) for x in (v, np.abs(v)))
        return np.stack([out, self.floor + self.rounding * size])


@every_backend
@every_case
def test_attention_matches_numpy(backend, case):
    run = Run(backend, case)
    expected, allowed = np.concatenate([run.expected(*qkv) for qkv in run.qkv], axis=1)
    np.testing.assert_array_less(np.abs(run.feed(0) - expected), allowed)


@every_native
@every_case
def test_bits_do_not_depend_on_chunks_pages_or_threads(backend, case):
    run = Run(backend, case)
    run.target.backend.library.set_threads(1)
    first = run.feed(1)
    run.target.backend.library.set_threads(5)
    np.testing.assert_array_equal(run.feed(2, page_size=48), first)
    assert np.isfinite(first).all()


@every_backend
def test_a_span_reads_pages_that_a_later_span_of_the_step_writes(backend):
    run = Run(backend, Case(1, 2, 16, 16))
    table = np.int32([[1, 2], [1, 3]])
    spans = make_spans([(1, 16, 4), (0, 0, 20)], table, 16, 24)
    inputs = [np.concatenate([x[16:20], x[:20]]) for x in run.qkv[0]]
    out, _ = run.step(make_pool(run.target, 2, 1, 16, 16, 4, False), spans, *inputs)
    np.testing.assert_allclose(out[:4], run.expected(*(x[:20] for x in run.qkv[0]))[0, 16:], atol=1e-5)


@every_native
@pytest.mark.parametrize(
    ("field", "index", "value", "message"),
    [
        ("page_table", (0, 1), 4, r"a page is 4, outside \[0, 3\]"),
        ("page_table", (0, 0), -1, "a page is -1"),
        ("destinations", 3, 64, r"a destination is 64, outside \[0, 63\]"),
        ("lengths", 0, 33, "context is 33"),
        ("lengths", 0, 19, "context is 19"),
        ("starts", 1, 25, "end is 25"),
        ("starts", 0, -1, "start is -1"),
        ("num_spans", 0, 2, "spans is 2"),
    ],
)
def test_bad_spans_are_refused(backend, field, index, value, message):
    run = Run(backend, Case(1, 1, 16, 0))
    spans = make_spans([(0, 0, 20)], np.int32([[1, 2]]), 16, 24)
    getattr(spans, field)[index] = value
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(
            run.step(make_pool(run.target, 2, 1, 16, 16, 4, False), spans, *(x[:24] for x in run.qkv[0]))
        )


@best_native
def test_bad_pools_are_refused(backend):
    with pytest.raises(ConfigError, match="multiple of 16 on CPU, not 24"):
        kernels.abstract_pool(make_target(backend), 1, 1, 8, 24, 4, False)
    with pytest.raises(ConfigError, match="3 KV heads cannot be split over 2"):
        kernels.abstract_pool(make_target(backend, devices=2), 1, 3, 8, 16, 4, False)
    with pytest.raises(ConfigError, match="exceed the limit"):
        kernels.abstract_pool(make_target(backend), 128, 1, 8, 16, 2**20, False)


@best_native
@pytest.mark.parametrize(("dtype", "quantized", "devices"), [(BF16, False, 1), (np.float32, True, 2)])
def test_pages_move_between_back_ends_exactly(backend, dtype, quantized, devices):
    case = Case(2, 1, 22, 0, dtype, quantized, devices=devices)
    ours, theirs = Run(backend, case), Run("reference", case)
    spans, pages = make_spans([(0, 0, 64)], np.int32([[3, 1]]), 32, 64), np.int32([3, 1])
    plains = []
    for run in (ours, theirs):
        _, pool = run.step(make_pool(run.target, 2, 2, 22, 32, 4, quantized), spans, *(x[:64] for x in run.qkv[0]))
        plains.append(jit(kernels.read_pages, run.target)(pool, pages))
    assert plains[0]["k"].shape == (2, 2, 32, 2, 22)
    assert np.any(plains[0]["k"][1])
    for name, expected in plains[1].items():
        assert plains[0][name].dtype == expected.dtype
        np.testing.assert_allclose(np.float32(plains[0][name]), np.float32(expected), rtol=2e-7)
    pool = jit(kernels.write_pages, ours.target)(
        make_pool(ours.target, 2, 2, 22, 32, 5, quantized), pages + 1, plains[1]
    )
    jax.tree.map(np.testing.assert_array_equal, jit(kernels.read_pages, ours.target)(pool, pages + 1), plains[1])


@every_native
@pytest.mark.parametrize("head_dim", [16, 128, 576])
@pytest.mark.parametrize("size", [2**-60, 1, 2**40])
def test_int16_sums_do_not_overflow(backend, head_dim, size):
    """Equal elements just under a power of two, and equal weights, make the largest sums that there can be."""
    run, length, value = Run(backend, Case(1, 1, head_dim, 0, BF16, integers=True)), 256, np.float32(255 / 128 * size)
    q, k, v = (np.full((length, head_dim), x, np.float32) for x in (100 / size, value, value))
    k[0], v[0] = k[0] / 4, -v[0]  # It would take all of the weight if the others' scores wrapped around.
    spans = make_spans([(0, 0, length)], np.int32([[1]]), length, length)
    out, _ = run.step(make_pool(run.target, 2, 1, head_dim, length, 2, False), spans, q, k, v)
    np.testing.assert_allclose(out, v, rtol=2**-9)


@every_native
def test_int16_attention_keeps_small_channels_beside_an_outlier(backend):
    run = Run(backend, Case(1, 2, 64, 0, BF16, integers=True))
    for q, k, v in run.qkv:
        k[:, 3] += 100  # As the biases of Qwen2's keys do.
        q[:, 3::64] /= 100
        v[0] /= 1000  # A first token's value is often tiny.
    expected, allowed = np.concatenate([run.expected(*qkv) for qkv in run.qkv], axis=1)
    np.testing.assert_array_less(np.abs(run.feed(0) - expected), 4 * allowed)


@every_native
def test_an_int16_pool_gives_its_pages_as_bfloat16_and_takes_them_back_unchanged(backend):
    run = Run(backend, Case(2, 1, 22, 0, BF16, integers=True))
    q, k, v = (x[:64] for x in run.qkv[0])
    k[1], k[2], v[3], v[4, 0], v[5, 0] = 0, k[2] * 1e-35, v[3] * 1e30, 7.999, np.nan
    spans, pages = make_spans([(0, 0, 64)], np.int32([[3, 1]]), 32, 64), np.int32([3, 1])
    _, pool = run.step(make_pool(run.target, 2, 2, 22, 32, 4, False), spans, q, k, v)
    plain = jit(kernels.read_pages, run.target)(pool, pages)
    for name, x in (("k", k), ("v", v)):
        assert plain[name].dtype == BF16
        stored, rounded = np.float32(plain[name][1]).reshape(64, 2, 22), np.float32(x.astype(BF16)).reshape(64, 2, 22)
        largest = np.abs(rounded).max(-1, keepdims=True)
        assert np.all((np.abs(stored - rounded) <= largest * 2**-14 + 1e-32) | np.isnan(stored) & np.isnan(largest))
    moved = jit(kernels.write_pages, run.target)(make_pool(run.target, 2, 2, 22, 32, 4, False), pages, plain)
    rows = 4 + pages
    np.testing.assert_array_equal(moved.arrays["scales"][rows], pool.arrays["scales"][rows])
    again = jit(kernels.read_pages, run.target)(moved, pages)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(np.float32(a), np.float32(b)), again, plain)
    spans = make_spans([(0, 63, 1)], np.int32([[3, 1]]), 32, 64)
    here, there = (np.asarray(run.step(each, spans, q, k, v)[0][0]) for each in (pool, moved))
    np.testing.assert_array_equal(here, there)
    assert np.isnan(here[:22]).all() and np.isfinite(here[22:]).all()
