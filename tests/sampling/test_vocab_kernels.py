"""Every form of the vocabulary primitives against sorting in NumPy."""

import functools

import jax
import numpy as np
import pytest
from scipy import special, stats

from jetstream_pt.kernels.cpu import library
from jetstream_pt.kernels.vocab import Softmax, VocabKernels
from jetstream_pt.kernels.vocab_cpu import CpuVocabKernels

f32 = np.float32

ROWS = {
    "normal": lambda rng, size: rng.normal(0, 3, size),
    "flat": lambda rng, size: rng.normal(5, 0.01, size),
    "equal": lambda rng, size: np.full(size, -2.5),
    "ties": lambda rng, size: rng.integers(-3, 3, size),
    "zeros of both signs": lambda rng, size: rng.choice([0.0, -0.0, -1.0], size),
    "neighbouring floats": lambda rng, size: 1 + rng.integers(0, 3, size) * 2.0**-23,
    "ascending": lambda rng, size: np.linspace(-20, 0, size),
    "vast range": lambda rng, size: -(10.0 ** rng.uniform(-30, 30, size)),
    "mostly forbidden": lambda rng, size: np.where(rng.permutation(size) < 5, rng.normal(size=size), -np.inf),
}


@functools.cache
def compiled(form):
    kernels = VocabKernels() if form == "jax.numpy" else CpuVocabKernels(library.load(form))

    @jax.jit
    def everything(softmax, keys, k, fraction):
        threshold = kernels.mass_threshold(softmax, fraction, keys)
        return {
            "argmax": kernels.argmax(softmax.scores),
            "kth": kernels.kth_largest(softmax.scores, k),
            "top": kernels.top_n(softmax.scores, k, 20),
            "nucleus": kernels.mass_threshold(softmax, fraction, softmax.scores),
            "threshold": threshold,
            "restricted": kernels.restrict(softmax, keys, threshold),
            "log_sum_exp": kernels.log_sum_exp(softmax),
            "deviation": kernels.deviation(softmax),
            "draw": kernels.draw(softmax, fraction),
        }

    return lambda *arguments: jax.device_get(everything(*arguments))


@pytest.fixture(params=["jax.numpy", *library.INSTRUCTION_SETS])
def run(request):
    if request.param != "jax.numpy" and library.load(request.param) is None:
        pytest.skip("not built, or not for this processor")
    return compiled(request.param)


def assert_cuts_at_mass(threshold, keys, probs, mass):
    assert threshold in keys[probs > 0]
    assert probs[keys >= threshold].sum() >= mass - 2e-6
    assert probs[keys > threshold].sum() <= mass + 2e-6


@pytest.mark.parametrize("size", [7, 9001])
def test_primitives_match_sorting(run, size):
    rng = np.random.default_rng(size)
    for name, make in ROWS.items():
        for k, fraction in [
            (1, 0),
            (2, 1e-9),
            (6, 0.3),
            (20, 0.5),
            (50, 0.9),
            (size // 2, 0.99),
            (size - 1, 1 - 2**-24),
        ]:
            scores, keys = make(rng, size).astype(f32), rng.normal(size=size).round(2).astype(f32)
            order = np.argsort(-scores, kind="stable")
            floor = f32(rng.choice([-np.inf, -np.inf, scores[order[size // 3]], scores[order[3]]]))
            scale = f32(rng.choice([1, 0.3, 4]))
            got = run(Softmax(scores, scores.max(), scale, floor), keys, np.int32(k), f32(fraction))
            print(name, k, fraction, floor, scale)

            assert got["argmax"] == (order[0], scores.max())
            assert got["kth"] == ((scores[order[k - 1]], order[k - 1]) if k < size else (-np.inf, size - 1))
            assert got["top"].tolist() == [*order[:k], *[-1] * 20][:20]

            exponents = np.where(scores >= floor, (scores.astype(float) - scores.max()) * scale, -np.inf)
            probs = special.softmax(exponents)
            if fraction < 0.999:  # Any nearer to 1, rounding may rightly keep everything.
                assert_cuts_at_mass(got["nucleus"], scores, probs, fraction)
                assert_cuts_at_mass(got["threshold"], keys, probs, fraction)
            assert probs[scores >= got["nucleus"]].sum() >= fraction - 2e-6
            kept = (scores >= floor) & (keys >= got["threshold"])
            np.testing.assert_array_equal(got["restricted"], np.where(kept, scores, -np.inf))
            expected = special.logsumexp(exponents), stats.entropy(probs)
            np.testing.assert_allclose(got["log_sum_exp"], expected, atol=1e-5)
            if name not in ("vast range", "neighbouring floats"):
                deviation = scores[np.isfinite(exponents)].astype(float).std()
                np.testing.assert_allclose(got["deviation"], deviation, rtol=1e-4, atol=1e-6)
            token = got["draw"]
            assert probs[token] > 0
            assert probs[:token].sum() - 2e-6 <= fraction <= probs[: token + 1].sum() + 2e-6


def test_filters_that_are_off_keep_everything(run):
    scores = np.arange(7, dtype=f32)
    for k in (0, -1, 7, 2**31 - 1):
        got = run(Softmax(scores, f32(6), f32(1), f32(-np.inf)), scores, np.int32(k), f32(1))
        assert got["kth"] == (-np.inf, 6)
        assert got["nucleus"] == -np.inf


@pytest.mark.parametrize("place", [0, 4000, 9000])
def test_nan_shows_in_the_peak_and_hangs_nothing(run, place):
    scores = np.random.default_rng(0).normal(size=9001).astype(f32)
    scores[place] = np.nan
    assert np.isnan(run(Softmax(scores, f32(np.nan), f32(1), f32(-np.inf)), scores, np.int32(5), f32(0.5))["argmax"][1])


def test_a_row_with_nothing_allowed_draws_no_token(run):
    scores = np.full(7, -np.inf, f32)
    assert run(Softmax(scores, f32(-np.inf), f32(1), f32(-np.inf)), scores, np.int32(2), f32(0.5))["draw"] == -1
