"""The two protocols that the load generator speaks."""

import json
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import grpc

from jetstream_pt.bench.datasets import Prompt
from jetstream_pt.bench.load import Chunk, Client, RequestFailed
from jetstream_pt.bench.settings import ClientConfig
from jetstream_pt.errors import ConfigError
from jetstream_pt.serving.proto import jetstream_pb2, jetstream_pb2_grpc

_CONNECT_SECONDS = 20


@asynccontextmanager
async def connect(config: ClientConfig) -> AsyncIterator[Client]:
    """A client of a server that answers. Proxy variables are ignored: the server is what is measured."""
    if config.base_url:
        try:
            context = ssl.create_default_context(cafile=config.tls_ca_file or None)
        except OSError as error:
            raise ConfigError(f"cannot read --tls_ca_file={config.tls_ca_file}: {error}") from None
        connector = aiohttp.TCPConnector(limit=0, ssl=context)
        timeout = aiohttp.ClientTimeout(total=config.request_timeout, sock_connect=_CONNECT_SECONDS)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=_credentials(config)) as session:
            http_client = OpenAIClient(config, session)
            await http_client.check()
            yield http_client
        return

    host = f"[{config.server}]" if ":" in config.server and config.server[0] != "[" else config.server
    address, options = f"{host}:{config.port}", [("grpc.enable_http_proxy", 0)]
    if config.tls_ca_file:
        credentials = grpc.ssl_channel_credentials(Path(config.tls_ca_file).read_bytes())
        channel = grpc.aio.secure_channel(address, credentials, options)
    else:
        channel = grpc.aio.insecure_channel(address, options)
    async with channel:
        grpc_client = GrpcClient(config, channel)
        await grpc_client.check(address)
        yield grpc_client


def _credentials(config: ClientConfig) -> dict[str, str]:
    return {"authorization": f"Bearer {config.api_key}"} if config.api_key else {}


class GrpcClient:
    """JetStream's `Decode`. Without sampling options it sends nothing that an upstream server would not know."""

    def __init__(self, config: ClientConfig, channel: grpc.aio.Channel) -> None:
        self._stub = jetstream_pb2_grpc.OrchestratorStub(channel)
        self._call_options = {"timeout": config.request_timeout, "metadata": tuple(_credentials(config).items())}
        self._fields: dict[str, Any] = {"priority": config.priority, "session_cache": config.session_cache}
        if sampling := config.sampling():
            self._fields["sampling_params"] = sampling | {"sampler_params": config.sampler_params}

    async def check(self, address: str) -> None:
        try:
            await self._stub.HealthCheck(jetstream_pb2.HealthCheckRequest(), timeout=_CONNECT_SECONDS)
        except grpc.aio.AioRpcError as error:
            # Any other status came from a server, which need not have this method.
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise ConfigError(f"no gRPC server answers at {address}: {error.details()}") from None

    async def stream(self, prompt: Prompt) -> AsyncIterator[Chunk]:
        request = jetstream_pb2.DecodeRequest(max_tokens=prompt.max_tokens, **self._fields)
        if isinstance(prompt.content, str):
            request.text_content.text = prompt.content
        else:
            request.token_content.token_ids.extend(prompt.content)
        try:
            async for response in self._stub.Decode(request, **self._call_options):
                for sample in response.stream_content.samples:
                    yield Chunk(len(sample.token_ids), sample.text, sample.token_ids)
                if response.HasField("usage"):
                    yield Chunk(usage=(response.usage.prompt_tokens, response.usage.completion_tokens))
        except grpc.aio.AioRpcError as error:
            raise RequestFailed(f"{error.code().name}: {error.details()}") from None


class OpenAIClient:
    """Streamed `/v1/completions`. A message counts as one token unless the server reports its usage."""

    def __init__(self, config: ClientConfig, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._base = config.base_url.rstrip("/")
        self._fields = {"stream": True, "stream_options": {"include_usage": True}, **config.sampling()}
        if config.model != "no_model":
            self._fields["model"] = config.model
        if config.priority:
            self._fields["priority"] = config.priority

    async def check(self) -> None:
        try:
            if not urlsplit(self._base).path:
                self._base += "/v1"
            async with self._session.get(f"{self._base}/models", allow_redirects=False) as response:
                await response.read()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ConfigError(f"no HTTP server answers at {self._base}: {_describe(error)}") from None

    async def stream(self, prompt: Prompt) -> AsyncIterator[Chunk]:
        body = {"prompt": prompt.content, "max_tokens": prompt.max_tokens, **self._fields}
        finished = False
        try:
            async with self._session.post(f"{self._base}/completions", json=body, allow_redirects=False) as response:
                if response.status != 200:
                    detail = (await response.content.read(1024)).decode(errors="replace")
                    raise RequestFailed(f"HTTP {response.status}: {detail}")
                async for line in response.content:
                    data = line.removeprefix(b"data:").strip() if line.startswith(b"data:") else b""
                    if data == b"[DONE]":
                        finished = True
                    elif data:
                        chunk, last = _read_event(json.loads(data))
                        finished |= last
                        yield chunk
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError) as error:
            raise RequestFailed(_describe(error)) from None
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise RequestFailed(f"not an OpenAI stream: {_describe(error)}") from None
        if not finished:
            raise RequestFailed("the stream ended before the answer did")


def _read_event(event: dict[str, Any]) -> tuple[Chunk, bool]:
    """An event's content, and whether it ends the answer."""
    if event.get("error"):
        raise RequestFailed(f"the server sent an error: {event['error']}")
    counts = event.get("usage")
    usage = (int(counts["prompt_tokens"]), int(counts["completion_tokens"])) if counts else None
    if not event.get("choices"):
        return Chunk(usage=usage), False
    choice = event["choices"][0]
    text, last = str(choice.get("text") or ""), bool(choice.get("finish_reason"))
    # Many servers close with an empty message that only holds the finish reason.
    return Chunk(tokens=int(bool(text) or not last), text=text, usage=usage), last


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
