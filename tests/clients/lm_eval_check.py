"""Scores a small log-likelihood task with lm-eval twice: through this server, and with its transformers back end.

Run by `make test-lm-eval`. The harness gets a virtual environment of its own, from deps/lm-eval.txt.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-3  # Nats in a whole continuation; both sides compute in float32, in different orders.

# The right ending comes first. Some are too hard for a small model, so that the accuracy is not simply 1.
QUESTIONS = [
    ("The capital of France is", ["Paris", "Madrid", "a kind of cheese"]),
    ("Water freezes at a temperature of zero degrees", ["Celsius", "Fahrenheit", "north"]),
    ("A spider has", ["eight legs", "six legs", "two wings"]),
    ("The opposite of hot is", ["cold", "warm", "loud"]),
    ("Seventeen times three equals", ["fifty-one", "twenty", "one hundred"]),
    ("The planet closest to the Sun is", ["Mercury", "Earth", "Neptune"]),
    ("Bees make", ["honey", "milk", "paper money"]),
    ("The capital of Australia is", ["Canberra", "Sydney", "Melbourne"]),
    ("In Czech, the word for devil is", ["ďábel", "pes", "voda"]),
    ("The Chinese greeting for hello is written", ["你好", "再见", "🔥"]),
    ("def add(a, b):\n    return a", ["+ b", "- b", "is None"]),
    ("If Ann is older than Bo, and Bo is older than Cy, the youngest is", ["Cy", "Ann", "Bo"]),
    ("The chemical symbol for tungsten is", ["W", "Tu", "T"]),
    ("A triangle has three", ["sides", "wheels", "owners"]),
    ("The day before Monday is", ["Sunday", "Tuesday", "Friday"]),
    ("The word 'stressed' spelt backwards is", ["desserts", "stressed", "deserts"]),
]


def write_task(folder):
    rows = [json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS]
    (folder / "questions.jsonl").write_text("\n".join(rows))
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [
            {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")
        ],
    }
    (folder / "endings.yaml").write_text(json.dumps(task))


@contextlib.contextmanager
def serving(model):
    flags = ["--bf16_enable=false", "--port=0", "--http_port=0", "--batch_size=8", "--max_cache_length=128"]
    command = [sys.executable, "-m", "jetstream_pt.cli", "serve", f"--model_id={model}", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            urls = (match[0] for line in server.stdout if (match := re.search(r"http://\S+", line)))
            yield next(urls, None) or sys.exit("the server did not start")
        finally:
            server.terminate()


def evaluate(harness, folder, back_end, arguments, *flags):
    """The task's scores, and (log-likelihood, is greedy) for every ending."""
    output = folder / back_end
    command = [harness, "--model", back_end, "--model_args", arguments, "--batch_size", "8", *flags]
    command += ["--tasks", "endings", "--include_path", folder, "--log_samples", "--output_path", output]
    subprocess.run(
        command, check=True, env=os.environ | {"HF_DATASETS_CACHE": str(folder / "cache"), "HF_DATASETS_OFFLINE": "1"}
    )
    results = json.loads(next(output.rglob("results_*.json")).read_text())["results"]["endings"]
    samples = map(json.loads, next(output.rglob("samples_*.jsonl")).read_text().splitlines())
    responses = [pair for sample in sorted(samples, key=lambda s: s["doc_id"]) for pair in sample["filtered_resps"]]
    scores = {name: results[f"{name},none"] for name in ("acc", "acc_norm")}
    return scores, [(float(likelihood), str(greedy)) for likelihood, greedy in responses]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("harness", help="Path of the lm_eval program.")
    parser.add_argument("--model_id", default=MODEL)
    arguments = parser.parse_args()
    model, harness = arguments.model_id, arguments.harness
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_task(folder)
        with serving(model) as url:
            scores, endings = evaluate(
                harness, folder, "local-completions", f"model={model},base_url={url}/v1/completions"
            )
        wanted_scores, wanted = evaluate(harness, folder, "hf", f"pretrained={model},dtype=float32", "--device", "cpu")
    pairs = list(zip(endings, wanted, strict=True))
    gap = max(abs(ours[0] - theirs[0]) for ours, theirs in pairs)
    disagreements = sum(ours[1] != theirs[1] for ours, theirs in pairs)
    print(f"local-completions: {scores}\ntransformers:      {wanted_scores}")
    print(f"{len(pairs)} endings: log-likelihoods differ by at most {gap:.1e}; is_greedy differs on {disagreements}")
    return int(scores != wanted_scores or not gap <= TOLERANCE or disagreements > 0)


if __name__ == "__main__":
    sys.exit(main())
