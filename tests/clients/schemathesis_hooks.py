"""Thins out generated bodies: with dozens of random options at once, hardly any would get as far as the engine."""

import random

import schemathesis

NEEDED = {"prompt", "messages", "tokens"}


@schemathesis.hook
def map_body(context, body):
    if not isinstance(body, dict) or context.operation.path == "/v1/generate":
        return body
    options = sorted(body.keys() - NEEDED - {"model"})
    kept = NEEDED | set(random.Random(repr(body)).sample(options, min(2, len(options))))
    return {name: value for name, value in body.items() if name in kept}
