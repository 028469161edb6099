"""Starts a server and opens 2,000 streams at once, half on each protocol, polling its health. Flags go to it."""

import asyncio
import json
import resource
import sys
import time
from collections import Counter

import aiohttp
import grpc

from jetstream_pt.serving.proto import jetstream_pb2 as pb
from tests.stress.soak import served

TOKENS = 4


async def flood(flags, streams):
    """Anything but an answer or a clean refusal raises."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 16), hard))
    counts, waits = Counter(), []
    async with served(["--port=0", "--http_port=0", *flags]) as (clients, _):

        async def stream(index):
            ask = clients.over_grpc if index % 2 else clients.over_http
            try:
                got = [token async for tokens in ask(f"{index}", TOKENS, {"ignore_eos": True}) for token in tokens]
                assert len(got) == TOKENS
                counts["answered"] += 1
            except grpc.aio.AioRpcError as error:
                assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED, error
                counts["refused"] += 1
            except aiohttp.ClientResponseError as error:
                assert error.status == 429 and "Retry-After" in error.headers, error
                counts["refused"] += 1

        everyone = asyncio.gather(*map(stream, range(streams)))
        while not everyone.done():
            started = time.perf_counter()
            assert (await clients.stub.HealthCheck(pb.HealthCheckRequest())).is_live
            async with clients.session.get(f"{clients.url}/health", raise_for_status=True):
                waits.append(time.perf_counter() - started)
            await asyncio.sleep(0.1)
        await everyone
        return {
            **counts,
            "leaked pages": await clients.metric("kv_pages_in_use"),
            "health checks": len(waits),
            "slowest health check, s": round(max(waits), 2),
        }


if __name__ == "__main__":
    print(json.dumps(asyncio.run(flood(sys.argv[1:], 2000)), indent=1))
