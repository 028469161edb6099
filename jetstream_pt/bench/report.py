"""A run's figures, as JetStream's benchmark prints and saves them, with a few more."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from jetstream_pt.bench.load import Outcome
from jetstream_pt.text import Tokenizer

FORMAT_VERSION = 1
Metrics = dict[str, Any]
_LATENCIES = {"ttft": "TTFT", "ttst": "TTST", "tpot": "TPOT", "decode_tpot": "decode TPOT", "itl": "ITL"}


def measure(outcomes: Sequence[Outcome]) -> Metrics:
    """Failed requests count towards the duration and nothing else. A latency that no request has is None."""
    done = [outcome for outcome in outcomes if not outcome.error]
    duration = max(outcome.ended for outcome in outcomes) - min(outcome.sent for outcome in outcomes)
    inputs, outputs = sum(o.input_tokens for o in done), sum(o.output_tokens for o in done)
    metrics: Metrics = {
        "completed": len(done),
        "failed": len(outcomes) - len(done),
        "duration": duration,
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(done) / duration,
        "input_throughput": inputs / duration,
        "output_throughput": outputs / duration,
        "overall_throughput": (inputs + outputs) / duration,
    }
    streamed = [o for o in done if len(o.arrivals) > 1]
    latencies = {
        "ttft": [(o.arrivals or [o.ended])[0] - o.sent for o in done],
        "ttst": [o.arrivals[1] - o.sent for o in streamed],
        # Upstream's TPOT has the queue and the prefill in it. Other tools mean decode_tpot by that name.
        "tpot": [(o.ended - o.sent) / o.output_tokens for o in done if o.output_tokens],
        "decode_tpot": [(o.ended - o.arrivals[0]) / (o.output_tokens - 1) for o in streamed if o.output_tokens > 1],
        "itl": [later - earlier for o in streamed for earlier, later in itertools.pairwise(o.arrivals)],
    }
    for name, seconds in latencies.items():
        figures = [np.mean(seconds), *np.percentile(seconds, [50, 99])] if seconds else [None] * 3
        for statistic, figure in zip(("mean", "median", "p99"), figures, strict=True):
            metrics[f"{statistic}_{name}_ms"] = None if figure is None else 1000 * float(figure)
    return metrics


def report_lines(metrics: Metrics) -> list[str]:
    lines = [
        f"Successful requests: {metrics['completed']}",
        f"Failed requests: {metrics['failed']}",
        f"Benchmark duration: {metrics['duration']:f} s",
        f"Total input tokens: {metrics['total_input_tokens']}",
        f"Total generated tokens: {metrics['total_output_tokens']}",
        f"Request throughput: {metrics['request_throughput']:.2f} requests/s",
        f"Input token throughput: {metrics['input_throughput']:.2f} tokens/s",
        f"Output token throughput: {metrics['output_throughput']:.2f} tokens/s",
        f"Overall token throughput: {metrics['overall_throughput']:.2f} tokens/s",
    ]
    for (name, title), statistic in itertools.product(_LATENCIES.items(), ("Mean", "Median", "P99")):
        if (figure := metrics[f"{statistic.lower()}_{name}_ms"]) is not None:
            lines.append(f"{statistic} {title}: {figure:.2f} ms")
    return lines


def save_result(metrics: Metrics, rate: float, model: str, tokenizer: str, metadata: Mapping[str, Any]) -> Path:
    date = datetime.now().strftime("%Y%m%d-%H%M%S")
    name = re.sub(r"[^\w.-]", "_", model.rstrip("/").rpartition("/")[2])[:100]
    result = {
        "format_version": FORMAT_VERSION,
        "metrics": {"num_prompts": metrics["completed"] + metrics["failed"], "request_rate": rate, **metrics},
        "dimensions": {"date": date, "model_id": model, "tokenizer_id": tokenizer, **metadata},
    }
    path = Path(f"JetStream-{rate}qps-{name}-{date}.json")
    path.write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")
    return path


def save_outputs(path: Path, outcomes: Sequence[Outcome], tokenizer: Tokenizer | None) -> None:
    rows = [
        {
            "prompt": outcome.prompt.text,
            "original_output": outcome.prompt.reference,
            "generated_text": "".join(outcome.pieces) or (tokenizer.decode(outcome.ids) if tokenizer else ""),
            "success": not outcome.error,
            "error": outcome.error or None,
            "latency": outcome.ended - outcome.sent,
            "ttft_sec": outcome.arrivals[0] - outcome.sent if outcome.arrivals else None,
            "prompt_len": outcome.input_tokens,
            "output_len": outcome.output_tokens,
            "sample_idx": outcome.prompt.index,
            "format_version": FORMAT_VERSION,
        }
        for outcome in outcomes
    ]
    path.write_text(json.dumps(rows, indent=2) + "\n", encoding="utf-8")


def save_plot(path: str, runs: Mapping[float, Metrics]) -> None:
    """Latency against output throughput, with a point for each request rate."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    titles = {"ttft": "Time to first token (ms)", "itl": "Inter-token latency (ms)"}
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        rates = sorted((rate for rate in runs if runs[rate][f"p99_{name}_ms"] is not None), key=lambda r: r or np.inf)
        throughputs = [runs[rate]["output_throughput"] for rate in rates]
        for statistic, label in (("median", "Median"), ("p99", "P99")):
            axes.plot(throughputs, [runs[rate][f"{statistic}_{name}_ms"] for rate in rates], marker="o", label=label)
        for rate, throughput in zip(rates, throughputs, strict=True):
            point, label = (throughput, runs[rate][f"p99_{name}_ms"]), f"{rate:g}/s" if rate else "at once"
            axes.annotate(label, point, xytext=(0, 6), textcoords="offset points", ha="center", fontsize=8)
        axes.set(xlabel="Output tokens/s", ylabel=title)
        axes.margins(0.08)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=150)
