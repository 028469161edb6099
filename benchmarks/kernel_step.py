"""Times one decoder step on the kernels alone, with random weights: no scheduler, sampler or tokenizer.

python benchmarks/kernel_step.py --formats int8,int4-32-a8 --cells 1x1@128,1x512@0
"""

import argparse
import statistics
import time
from typing import Any

import jax
import numpy as np

from jetstream_pt import kernels
from jetstream_pt.config import EngineConfig
from jetstream_pt.kernels.quantization import random_matrix

# SmolLM2-360M.
LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 32, 960, 2560, 15, 5, 64, 49152
PAGE = 16


def parse_format(name: str) -> kernels.Quantization | None:
    """bf16, float32, mxfp4, or int8, int4 or fp8 followed by any of -BLOCK, -a8, -zeros and -ordered."""
    kind, *options = name.split("-")
    if kind in ("bf16", "float32"):
        return None
    block = next((int(option) for option in options if option.isdigit()), 32 if kind == "mxfp4" else None)
    encoding: Any = {"fp8": "e4m3", "mxfp4": "e2m1"}.get(kind, "int")
    features = {"zero_points": "zeros" in options, "ordered": "ordered" in options}
    published = encoding != "int" or any(features.values())
    bits: Any = int(kind[-1])
    return kernels.Quantization(bits, block, "a8" in options, published=published, encoding=encoding, **features)


def random_weights(target: kernels.Target, quantization: kernels.Quantization | None, layers: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)

    def matrix(count: int, outputs: int, inputs: int, quantization: Any = quantization) -> kernels.Matrix:
        builder = kernels.MatrixBuilder(target, kernels.MatrixSpec(count, outputs, inputs, quantization=quantization))
        weights = np.resize((rng.standard_normal((67, inputs)) * 0.02).astype(target.dtype), (outputs, inputs))
        tensors: Any = (weights,)
        if quantization and quantization.published:
            tensors = random_matrix(quantization, outputs, inputs, rng)
            # As in GPTQ, the matrices that read one input have one order.
            tensors[3] = np.random.default_rng(0).permutation(inputs) if quantization.ordered else None
        elif quantization:
            tensors = kernels.quantize(weights, quantization)
        for layer in range(count):
            builder.add(layer, *tensors)
        return builder.finish()

    return {
        "qkv": [matrix(layers, heads * HEAD_DIM, WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS)],
        "out": [matrix(layers, WIDTH, HEADS * HEAD_DIM)],
        "mlp": [matrix(layers, HIDDEN, WIDTH), matrix(layers, HIDDEN, WIDTH), matrix(layers, WIDTH, HIDDEN)],
        "head": matrix(1, VOCABULARY, WIDTH, quantization and kernels.Quantization(8, None, quantization.activations)),
        "norm": kernels.Norm(jax.numpy.ones((layers, WIDTH)), 1e-5),
    }


def make_spans(streams: int, tokens: int, context: int) -> kernels.Spans:
    pages = -(-(context + tokens) // PAGE)
    table = 1 + np.arange(streams * pages).reshape(streams, pages)
    span_of, positions = np.repeat(np.arange(streams), tokens), np.tile(context + np.arange(tokens), streams)
    destinations = table[span_of, positions // PAGE] * PAGE + positions % PAGE
    starts, lengths = np.arange(streams + 1) * tokens, [context + tokens] * streams
    arrays = (positions, span_of, destinations, starts, lengths, table, [streams], [streams * tokens])
    return kernels.Spans(*(jax.numpy.asarray(array, np.int32) for array in arrays))


def step(target: kernels.Target, weights: dict[str, Any], pool: kernels.Pool, spans: kernels.Spans) -> Any:
    live, norm = spans.num_tokens, weights["norm"]
    rotation = kernels.rotation(target, spans.positions, 1e5 ** -np.linspace(0, 1, HEAD_DIM // 2))

    def layer(index: jax.Array, state: Any) -> Any:
        x, pool = state
        qkv = kernels.linear(target, kernels.rms_norm(target, x, norm, index, live), weights["qkv"], index, live)
        mixed, pool = kernels.attention(target, *qkv, pool, index, spans, kernels.Scoring(HEAD_DIM**-0.5), rotation)
        x += kernels.linear(target, mixed, weights["out"], index, live)[0]
        return x + kernels.mlp(
            target, kernels.rms_norm(target, x, norm, index, live), *weights["mlp"], index, live
        ), pool

    x = kernels.embed(target, spans.positions, weights["head"])
    x, pool = jax.lax.fori_loop(0, pool.shard.layers, layer, (x, pool))
    return kernels.logits(target, x[spans.starts[1:] - 1], weights["head"], spans.num_spans), pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", default="bf16,int8,int8-a8,int4-32,int4-32-a8", help=parse_format.__doc__)
    parser.add_argument("--cells", default="1x1@128,4x1@128,32x1@128,1x512@0,8x1@2048", help="STREAMSxTOKENS@CONTEXT")
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=1.0, help="Time spent on each cell, after one warm-up step.")
    parser.add_argument("--quantize_kv_cache", action="store_true")
    args = parser.parse_args()
    for name in args.formats.split(","):
        quantization = parse_format(name)
        activations = bool(quantization and quantization.activations)  # They also choose attention's arithmetic.
        config = EngineConfig(
            model_id="random",
            bf16_enable=name != "float32",
            cpu_threads=args.threads,
            quantize_weights=activations,
            quantize_activation=activations,
        )
        target = kernels.pick_target(jax.devices()[:1], config)
        weights = random_weights(target, quantization, args.layers)
        run = jax.jit(step, static_argnums=0, donate_argnums=2)
        for cell in args.cells.split(","):
            streams, tokens, context = map(int, cell.replace("@", "x").split("x"))
            spans = make_spans(streams, tokens, context)
            sizes = (args.layers, KV_HEADS, HEAD_DIM, PAGE, 1 + spans.page_table.size, args.quantize_kv_cache)
            shapes = kernels.abstract_pool(target, *sizes)
            pool = jax.tree.map(lambda leaf: jax.numpy.zeros(leaf.shape, leaf.dtype, device=leaf.sharding), shapes)
            times: list[float] = []
            while len(times) < 2 or sum(times[1:]) < args.seconds:
                start = time.perf_counter()
                _, pool = jax.block_until_ready(run(target, weights, pool, spans))
                times.append(time.perf_counter() - start)
            median, best = statistics.median(times[1:]), min(times[1:])
            rate = streams * tokens / median
            print(
                f"{name:12} {cell:10} {median * 1e3:8.2f} ms (best {best * 1e3:8.2f}) {rate:7.1f} tokens/s", flush=True
            )


if __name__ == "__main__":
    main()
