"""Thins out generated bodies: with dozens of random options at once, hardly any would get as far as the engine."""

import atexit
import random
from collections import Counter

import schemathesis

NEEDED = {"prompt", "messages", "input", "tokens"}
answered = Counter()


@schemathesis.hook
def map_body(context, body):
    if not isinstance(body, dict) or context.operation.path == "/v1/generate":
        return body
    options = sorted(body.keys() - NEEDED - {"model"})
    kept = NEEDED | set(random.Random(repr(body)).sample(options, min(2, len(options))))
    body = {name: value for name, value in body.items() if name in kept}
    # The description has these as optional, since other fields can stand in for them, so they are seldom generated.
    if context.operation.path == "/v1/responses" and not body.get("input"):
        body["input"] = "Hi"
    if context.operation.path == "/tokenize" and body.get("prompt") is None and body.get("messages") is None:
        body["prompt"] = "Hi"
    return body


@schemathesis.hook
def after_call(context, case, response):
    answered[case.operation.path] += response.status_code == 200


@atexit.register
def report():
    print("answered with 200:", ", ".join(f"{path} {count}" for path, count in sorted(answered.items())))
