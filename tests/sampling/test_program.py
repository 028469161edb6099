"""What the program does around any sampler."""

import re

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from jetstream_pt.params import MAX_BIASED_TOKENS, MAX_LOGPROBS, SamplingParams
from jetstream_pt.sampling import BAD_LOGITS, INVALID_TOKEN
from tests.sampling.harness import CONTEXT, FORMS, ROWS, VOCAB, harness

pytestmark = pytest.mark.parametrize("form", FORMS)

MIXED = [
    SamplingParams(logprobs=3),
    SamplingParams(top_k=5, seed=1),
    SamplingParams(sampler="topk", top_k=30, seed=2, repetition_penalty=1.5),
    SamplingParams(sampler="nucleus", top_p=0.9, seed=3, logit_bias={4: 5}),
    SamplingParams(sampler="mirostat", seed=4, logprobs=0),
    SamplingParams(sampler="typical", seed=5, regex="."),
    SamplingParams(sampler="top_n_sigma", seed=6, frequency_penalty=1, min_tokens=9),
    SamplingParams(sampler="weighted", seed=7, logprobs=20),
]


def random_logits(rows):
    return np.random.default_rng(0).normal(0, 2, (rows, VOCAB)).astype(np.float32)


def mask_of(*tokens):
    return np.packbits(np.isin(np.arange(1024), tokens), bitorder="little").view(np.uint32)


def test_each_row_of_a_mixed_batch_equals_that_row_alone(form):
    rng, run = np.random.default_rng(1), harness(form).run
    logits, records = random_logits(8), np.stack([harness(form).record(params, 3, [2]) for params in MIXED])
    lengths, history = rng.integers(3, CONTEXT, 8), rng.integers(VOCAB, size=(8, CONTEXT))
    masks = rng.integers(2**32, size=(8, 32), dtype=np.uint32)
    together = run(logits, records, lengths, history, masks)
    assert (together.tokens >= 0).all()
    for row in range(8):
        alone = run(*(array[row : row + 1] for array in (logits, records, lengths, history, masks)))
        for mine, theirs in zip(alone, together, strict=True):
            np.testing.assert_array_equal(mine[0], theirs[row])


def test_logprobs_are_the_raw_models_and_equal_those_of_scoring(form):
    logits = random_logits(3)
    filtered = {"temperature": 0.5, "top_k": 2, "repetition_penalty": 3, "logit_bias": {17: 100}}
    records = [harness(form).record(SamplingParams(logprobs=count, **filtered)) for count in (0, 4, MAX_LOGPROBS)]
    result = harness(form).run(logits, records, history=17)
    expected, order = log_softmax(logits.astype(float), axis=1), np.argsort(-logits, axis=1)
    assert result.tokens.tolist() == [17] * 3
    np.testing.assert_allclose(result.logprobs, expected[:, 17], atol=2e-6)
    for row, count in enumerate((0, 4, MAX_LOGPROBS)):
        assert result.top_ids[row].tolist() == [*order[row, :count], *[-1] * (MAX_LOGPROBS - count)]
        np.testing.assert_allclose(result.top_logprobs[row, :count], expected[row, order[row, :count]], atol=2e-6)

    padded = np.resize(logits, (ROWS, VOCAB))
    scored = jax.jit(harness(form).samplers.score)(padded, np.full(ROWS, 17, np.int32), np.int32(3))
    for score, sampled in zip(scored, result[2:], strict=True):
        np.testing.assert_array_equal(score[2], sampled[2])


def test_a_mask_binds_every_sampler_and_only_rows_with_a_grammar(form):
    allowed, names = (0, 31, 32, VOCAB - 1), harness(form).samplers.describe()
    fields = {"topk": {"top_k": 10}, "nucleus": {"top_p": 0.9}}
    bound = [SamplingParams(sampler=name, regex=".", logit_bias={5: 100}, **fields.get(name, {})) for name in names]
    records = [harness(form).record(params) for params in [*bound, SamplingParams()]]
    logits = random_logits(len(records))
    tokens = harness(form).run(logits, records, masks=mask_of(*allowed)).tokens
    assert set(tokens[:-1]) <= set(allowed)
    assert tokens[-1] == logits[-1].argmax()


def test_min_tokens_gives_way_only_to_a_finished_grammar(form):
    record = harness(form).record(SamplingParams(regex=".", min_tokens=5, logit_bias={2: 100}), stop_ids=[2])
    result = harness(form).run(random_logits(3), [record] * 3, [5, 6, 5], masks=[mask_of(2, 8)] * 2 + [mask_of(2)])
    assert result.tokens.tolist() == [8, 2, 2]


def test_the_largest_bias_list_applies_in_full(form):
    bias = dict.fromkeys(range(MAX_BIASED_TOKENS - 1), -100) | {VOCAB - 1: 100}
    assert (
        harness(form).run(random_logits(1), [harness(form).record(SamplingParams(logit_bias=bias))]).tokens == VOCAB - 1
    )


def test_bad_logits_fail_their_own_rows(form):
    records = [harness(form).record(params) for params in MIXED]
    logits = random_logits(8)
    healthy = harness(form).run(logits, records, masks=mask_of(1, 2)).tokens
    logits[0, 0], logits[2, 500], logits[5, 900] = np.nan, np.inf, np.nan  # The last is under its row's mask.
    healthy = np.where(np.isin(np.arange(8), [0, 2, 5]), BAD_LOGITS, healthy)
    np.testing.assert_array_equal(harness(form).run(logits, records, masks=mask_of(1, 2)).tokens, healthy)


def test_an_empty_mask_gives_no_token(form):
    records = [harness(form).record(SamplingParams(regex=".", temperature=value)) for value in (0, 1)]
    assert harness(form).run(random_logits(2), records, masks=mask_of()).tokens.tolist() == [INVALID_TOKEN] * 2


def test_nothing_sorts_or_draws_noise_as_long_as_the_vocabulary(form):
    shapes = [(4, VOCAB), (4, harness(form).samplers.record_width), (4, CONTEXT), (4,), (4,), (4, 32), ()]
    dtypes = [np.float32, *[np.int32] * 4, np.uint32, np.int32]
    text = str(jax.make_jaxpr(harness(form).samplers.sample)(*map(jax.ShapeDtypeStruct, shapes, dtypes)))
    assert "random_fold_in" in text
    assert not re.search(r"= (sort|top_k|approx_top_k|random_bits)\b", text)
