import asyncio
import itertools

import pytest
from scipy import stats

from jetstream_pt.bench.datasets import Prompt
from jetstream_pt.bench.load import Chunk, Outcome, RequestFailed, arrival_times, run_load, warmup_prompts
from jetstream_pt.bench.report import measure, report_lines


def test_arrivals_are_poisson():
    gaps = [later - earlier for earlier, later in itertools.pairwise(arrival_times(5000, rate=8, seed=1))]
    assert stats.kstest(gaps, stats.expon(scale=1 / 8).cdf).pvalue > 0.01
    assert arrival_times(3, rate=0, seed=1) == [0, 0, 0]


def test_the_concurrency_limit_is_reached_and_kept_and_failures_stay_alone():
    class Counting:
        open = most = 0

        async def stream(self, prompt):
            self.open += 1
            self.most = max(self.most, self.open)
            for _ in range(20):
                await asyncio.sleep(0)
            self.open -= 1
            if prompt.index == 4:
                raise RequestFailed("no\nroom")
            yield Chunk(tokens=prompt.index)

    client = Counting()
    outcomes = asyncio.run(run_load(client, [Prompt("x", 1, index=i) for i in range(10)], concurrency=3))
    assert client.most == 3
    assert [o.error or o.output_tokens for o in outcomes] == [0, 1, 2, 3, "no room", 5, 6, 7, 8, 9]


def test_sampled_warmup_takes_one_prompt_of_each_length_class_twice():
    prompts = [Prompt("x", 1, length) for length in (3, 16, 17, 32, 33, 1000)]
    assert sorted(p.length for p in warmup_prompts(prompts, "sampled")) == [3, 3, 17, 17, 33, 33, 1000, 1000]


def test_figures_worked_by_hand():
    prompt = Prompt("x", 1)
    metrics = measure(
        [
            Outcome(prompt, sent=10, ended=14, arrivals=[11, 12, 14], input_tokens=5, output_tokens=4),
            Outcome(prompt, sent=11, ended=14, arrivals=[14], input_tokens=3, output_tokens=1),
            Outcome(prompt, sent=12, ended=20, arrivals=[19], input_tokens=9, output_tokens=1, error="cut"),
        ]
    )
    assert metrics["p99_itl_ms"] == pytest.approx(1990)
    assert {
        "Successful requests: 2",
        "Failed requests: 1",
        "Benchmark duration: 10.000000 s",
        "Total input tokens: 8",
        "Total generated tokens: 5",
        "Request throughput: 0.20 requests/s",
        "Input token throughput: 0.80 tokens/s",
        "Output token throughput: 0.50 tokens/s",
        "Mean TTFT: 2000.00 ms",
        "P99 TTFT: 2980.00 ms",
        "Mean TTST: 2000.00 ms",
        "Median TPOT: 2000.00 ms",
        "Mean decode TPOT: 1000.00 ms",
        "Mean ITL: 1500.00 ms",
    } <= set(report_lines(metrics))
