"""This engine, through the `Service` that its servers use: scheduling, sampling and detokenizing are all timed."""

import asyncio
import resource
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from jetstream_pt.bench import report
from jetstream_pt.bench.datasets import Prompt
from jetstream_pt.bench.load import Chunk, run_load
from jetstream_pt.bench.steps import RandomPrompts, time_decode, time_prefill
from jetstream_pt.cli.flags import parse
from jetstream_pt.config import EngineConfig
from jetstream_pt.params import SamplingParams
from jetstream_pt.request import Delta


class Ours:
    def __init__(self, flags: Sequence[str], prefill_contexts: bool = False) -> None:
        import jax

        from jetstream_pt.service import Service

        self._service = Service(parse(flags, EngineConfig)[0], jax.devices("cpu")[:1])
        self._runner = self._service.replicas[0].engine._runner
        self._prompts = RandomPrompts()
        self._prefill_contexts = prefill_contexts
        self._fill_pool()

    def prefill(self, streams: int, length: int) -> float:
        return time_prefill(self._service, self._prompts(streams, length))

    def decode(self, streams: int, length: int, steps: int) -> float:
        """The peers copy one context to every stream. Sharing pages would flatter us, and computing them takes minutes.

        So each stream gets pages of its own, but the untimed steps that would fill them are not run.
        """
        forward = self._runner.forward

        def decode_only(step: Any, *arguments: Any) -> Any:
            return forward(step, *arguments) if self._prefill_contexts or max(step.counts) == 1 else nothing

        nothing = mock.Mock()
        with mock.patch.object(self._runner, "forward", decode_only):
            return time_decode(self._service, self._prompts(streams, length), steps)

    def serve(self, prompts: Sequence[Prompt], clients: int, sampling: Mapping[str, Any]) -> report.Metrics:
        """The serving client's load, without a server or a socket in between."""
        return report.measure(asyncio.run(run_load(_Direct(self._service, sampling), prompts, concurrency=clients)))

    def memory(self) -> dict[str, int]:
        from jetstream_pt.engine.memory import bytes_per_device

        network = self._runner.network
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return {"weights": bytes_per_device(network.weights), "pool": bytes_per_device(network._pool), "peak": peak}

    def _fill_pool(self) -> None:
        """Copies one real page over all the others, in place, so that the pages that `decode` skips are not blank."""
        import jax

        sizes, network = self._service.sizes, self._runner.network
        self.prefill(1, sizes.page_size)

        @partial(jax.jit, donate_argnums=0)
        def spread(pages: jax.Array, page: jax.Array) -> jax.Array:
            # A broadcast would go through a second pool, and show in the peak memory.
            return jax.lax.fori_loop(0, len(pages), lambda i, pages: pages.at[i].set(page[i // sizes.pages]), pages)

        def fill(pages: jax.Array) -> jax.Array:
            written = 1 + int(np.asarray(pages[1 : sizes.pages]).reshape(sizes.pages - 1, -1).any(axis=1).argmax())
            return spread(pages, pages[written :: sizes.pages].block_until_ready())

        network._pool = jax.block_until_ready(jax.tree.map(fill, network._pool))


class _Direct:
    def __init__(self, service: Any, sampling: Mapping[str, Any]) -> None:
        self._service, self._sampling = service, sampling

    async def stream(self, prompt: Prompt) -> AsyncIterator[Chunk]:
        loop = asyncio.get_running_loop()
        deltas: asyncio.Queue[Delta] = asyncio.Queue()
        job = self._service.prepare(prompt.content, SamplingParams(max_tokens=prompt.max_tokens, **self._sampling))
        self._service.submit(job, lambda delta: loop.call_soon_threadsafe(deltas.put_nowait, delta))
        while True:
            delta = await deltas.get()
            if delta.error is not None:
                raise delta.error
            yield Chunk(tokens=1)
            if delta.finish_reason:
                return
