"""SmolLM2-135M-Instruct on the tuned kernels: its tokens against transformers, and the reproducibility promise."""

import dataclasses
import hashlib

import numpy as np
import pytest

from jetstream_pt.engine.runner import Executor
from jetstream_pt.params import SamplingParams
from tests.support import mixed_requests, one_by_one, outputs, start_llm

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 16
LEDGER = "".join(f"On day {day} the shop sold {day * 7 % 23} loaves and {day * 5 % 17} pies.\n" for day in range(1, 60))
TEXTS = [
    "Hello",
    "def fibonacci(n):\n    ",
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
    "Příliš žluťoučký kůň 🔥 你好，世界。",
    "12 + 30 = 42\n15 + 9 =",
    LEDGER,
]


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts = [tokenizer(text, return_tensors="pt") for text in TEXTS]
    answers = [model.generate(**prompt, do_sample=False, max_new_tokens=NEW_TOKENS)[0].tolist() for prompt in prompts]
    assert len(answers[-1]) > 1000 + NEW_TOKENS
    return answers


@pytest.fixture
def logit_digests(monkeypatch):
    """A digest of every row of logits that is sampled from."""
    digests, sample = set(), Executor.sample

    def spy(self, logits, slots, *rest):
        digests.update(hashlib.sha1(row.tobytes()).digest() for row in np.asarray(logits)[: len(slots)])
        return sample(self, logits, slots, *rest)

    monkeypatch.setattr(Executor, "sample", spy)
    return digests


@pytest.mark.parametrize("devices", [1, 3])
def test_float32_greedy_tokens_equal_transformers_alone_and_batched(reference, logit_digests, devices):
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS)
    with start_llm(MODEL, devices, batch_size=6, max_cache_length=1280, token_buckets="1,8,192") as llm:
        assert llm.service.replicas[0].target.backend.name == "cpu"
        alone = one_by_one(llm, TEXTS, [params] * len(TEXTS))
        logits_alone = set(logit_digests)
        logit_digests.clear()
        batched = llm.generate(TEXTS, params)
    for results in (alone, batched):
        assert [[*result.prompt_token_ids, *result.token_ids] for result in results] == reference
    assert logit_digests == logits_alone and len(logits_alone) >= sum(len(result.token_ids) for result in alone)


@pytest.mark.parametrize(
    "precision",
    [
        {},
        {"bf16_enable": True},
        {"bf16_enable": True, "quantize_weights": True},
        {"bf16_enable": True, "quantize_weights": True, "quantize_activation": True},
        {"bf16_enable": True, "quantize_weights": True, "quantize_activation": True, "quantize_kv_cache": True},
        {"bf16_enable": True, "quantize_weights": True, "quantize_type": "int4_blockwise", "quantize_block_size": 32},
    ],
    ids=["float32", "bfloat16", "int8", "int8-activations", "int8-activations-and-cache", "int4"],
)
def test_a_seeded_request_is_bitwise_the_same_alone_batched_chunked_cached_and_preempted(precision):
    prompts, params = mixed_requests(6, seed=6, longest_prompt=50, max_tokens=20, vocab_size=49152)
    sizes = {"batch_size": 6, "token_buckets": "1,6,19", "paged_attention_total_num_pages": 10}
    with start_llm(MODEL, **sizes, **precision) as llm:
        alone = outputs(one_by_one(llm, prompts, params))
        assert llm.service.stats().preemptions == 0
        assert outputs(llm.generate(prompts, params)) == alone
        assert llm.service.stats().preemptions > 0

        index = max((0, 1, 2, 4), key=lambda index: len(prompts[index]))
        again = dataclasses.replace(params[index], cache_salt="again")
        cold, cached = (llm.generate(prompts[index], again)[0] for _ in range(2))
    assert cold.cached_tokens == 0 < cached.cached_tokens
    assert outputs([cached]) == [alone[index]]
