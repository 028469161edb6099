"""Batch jobs on a real engine."""

import json

from tests.support import SMALL

FLAGS = {**SMALL, "cpu_threads": 1, "seed": 7, "temperature": 1.0}


def arguments(model, source, output, **flags):
    flags = {"model_id": model, "input": source, "output": output, **FLAGS, **flags}
    return ["batch", *(f"--{name}={value}" for name, value in flags.items())]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
