"""The routes."""

import contextlib
import datetime
import logging
import time
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route

from jetstream_pt import __version__
from jetstream_pt.errors import EngineError, InvalidRequestError, JetstreamError, renaming
from jetstream_pt.orchestrator import openai_logprobs
from jetstream_pt.orchestrator.admission import Orchestrator
from jetstream_pt.orchestrator.bodies import ModelRequest
from jetstream_pt.orchestrator.dialects.messages import MessagesRequest
from jetstream_pt.orchestrator.dialects.responses import ResponsesRequest
from jetstream_pt.orchestrator.embedding_request import EmbeddingRequest
from jetstream_pt.orchestrator.openai_requests import ChatRequest, CompletionRequest
from jetstream_pt.orchestrator.sampling_fields import SamplingRequest
from jetstream_pt.orchestrator.ticket import Ticket
from jetstream_pt.params import MAX_STAGES, SamplingParams
from jetstream_pt.serving.http import errors, playground, shapes, tokens
from jetstream_pt.serving.http.admin import add_admin_routes
from jetstream_pt.serving.http.body import BoundedRoute, count_as_body
from jetstream_pt.serving.http.embeddings import EmbeddingsReply
from jetstream_pt.serving.http.gate import GENERATING_PATHS, OPEN_PATHS, Gate
from jetstream_pt.serving.http.jetstream import DecodeReply, DecodeRequest
from jetstream_pt.serving.http.messages import MessagesReply
from jetstream_pt.serving.http.reply import Reply
from jetstream_pt.serving.http.responses.history import look_up
from jetstream_pt.serving.http.responses.reply import ResponsesReply
from jetstream_pt.serving.http.responses.store import ResponseStore, not_found
from jetstream_pt.serving.metrics import CONTENT_TYPE, Metrics
from jetstream_pt.serving.settings import ServerConfig

logger = logging.getLogger(__name__)


def create_app(orchestrator: Orchestrator, metrics: Metrics, server_config: ServerConfig, loopback: bool) -> FastAPI:
    async def refuse(request: Request, error: Exception) -> Response:
        scope, ticket = request.scope, _ticket(request)
        # JetStream's route answers a bad body with 422, OpenAI's with 400.
        refusal = errors.to_http(error, 422 if scope["path"] == "/v1/generate" else 400)
        if scope["path"] in GENERATING_PATHS:
            cause = InvalidRequestError(refusal.detail, refusal.param) if refusal.status_code < 429 else error
            orchestrator.record_refusal(ticket, cause)
        response = refusal.response(scope)
        if refusal.status_code == 405:  # Starlette lists the methods of only the first route with this path.
            routes = [
                route for route in app.routes if isinstance(route, Route) and route.matches(scope)[0] != Match.NONE
            ]
            response.headers["allow"] = ", ".join(sorted({name for route in routes for name in route.methods or ()}))
        if refusal.status_code == 500:  # Starlette sends this one from outside `Gate`, and then logs the traceback.
            logger.error("request %s failed", ticket.id)
            response.headers["x-request-id"] = ticket.id
        return response

    # FastAPI's own documentation pages load scripts from other sites.
    app = FastAPI(title="jetstream_pt", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.add_middleware(Gate, orchestrator=orchestrator, config=server_config, loopback=loopback)
    if server_config.allowed_origins:  # It goes outside the gate, since a preflight request carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=server_config.allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After", "X-Request-Id", "Request-Id"],
        )
    for kind in (HTTPException, RequestValidationError, JetstreamError, Exception):
        app.add_exception_handler(kind, refuse)
    app.router.route_class = BoundedRoute
    app.router.responses = {
        "4XX": {"model": shapes.ErrorReply, "description": "The request is refused; 429 has Retry-After."},
        "503": {"model": shapes.ErrorReply, "description": "The server is draining or has failed."},
    }
    _add_model_routes(app.router, orchestrator)
    _add_responses_routes(app.router, orchestrator, server_config)
    _add_messages_routes(app.router, orchestrator)
    _add_server_routes(app.router, orchestrator, metrics)
    if orchestrator.service.config.enable_admin:
        add_admin_routes(app.router, orchestrator.service)
    if server_config.api_key:
        _describe_key(app)
    return app


def _add_model_routes(router: APIRouter, orchestrator: Orchestrator) -> None:
    service = orchestrator.service
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "jetstream_pt",
        "max_model_len": service.max_length,
        "input_modalities": ["text", "image"] if service.node.images.takes_images else ["text"],
    }
    anthropic_card = {
        "id": service.name,
        "type": "model",
        "display_name": service.name,
        "created_at": datetime.datetime.now(datetime.UTC).replace(microsecond=0),
        "max_input_tokens": service.max_length,
        "lifecycle": "active",
    }

    def describe(name: str, request: Request) -> dict[str, Any]:
        is_adapter = name in service.adapters.named
        if errors.speaks_anthropic(request.scope):
            return anthropic_card | ({"id": name, "display_name": name} if is_adapter else {})
        return card | ({"id": name, "parent": service.name} if is_adapter else {})

    @router.post("/v1/completions", response_model=shapes.Completion, responses={200: shapes.EVENTS})
    async def create_completion(body: CompletionRequest, request: Request) -> Response:
        """Continues one prompt or several."""
        _choose_model(orchestrator, body)
        return await _ticket(request).run(lambda: Reply(orchestrator, body))

    @router.post("/v1/chat/completions", response_model=shapes.ChatCompletion, responses={200: shapes.EVENTS})
    async def create_chat_completion(body: ChatRequest, request: Request) -> Response:
        """Writes the assistant's next turn."""
        _choose_model(orchestrator, body)
        return await _ticket(request).run(lambda: Reply(orchestrator, body))

    @router.post("/v1/embeddings", response_model=shapes.Embeddings)
    async def create_embeddings(body: EmbeddingRequest, request: Request) -> Response:
        """A vector for each text or list of token ids."""
        _choose_model(orchestrator, body)
        return await _ticket(request).run(lambda: EmbeddingsReply(orchestrator, body))

    @router.post("/v1/generate", response_class=Response, responses={200: shapes.EVENTS})
    async def generate(body: DecodeRequest, request: Request) -> Response:
        """JetStream's route. The reply is JSON objects back to back, without the framing of server-sent events."""
        return await _ticket(request).run(lambda: DecodeReply(orchestrator, body))

    @router.get("/v1/models", response_model=shapes.ModelList)
    async def list_models(request: Request) -> Response:
        """The model, then its adapters. With `anthropic-version`, this and the next route use Anthropic's shapes."""
        cards = [describe(name, request) for name in (service.name, *service.adapters.named)]
        if errors.speaks_anthropic(request.scope):
            return _json({"data": cards, "has_more": False, "first_id": card["id"], "last_id": cards[-1]["id"]})
        return _json({"object": "list", "data": cards})

    @router.get("/v1/models/{model:path}", response_model=shapes.Model)
    async def retrieve_model(model: str, request: Request) -> Response:
        _check_model(orchestrator, model)
        return _json(describe(model, request))

    @router.get("/v1/samplers", response_model=shapes.Samplers)
    async def list_samplers() -> Response:
        """Every registered sampler, stage and combiner with its fields, and their defaults on this server."""
        default = service.samplers.resolve(SamplingParams(), jetstream=False).sampler
        samplers = service.samplers.describe()
        for name, sampler in samplers.items():
            with contextlib.suppress(InvalidRequestError):  # It has a field that only a request can fill.
                resolved = service.samplers.resolve(SamplingParams(sampler=name), jetstream=False)
                for field, value in (resolved.sampler_params or {}).items():
                    sampler["fields"][field]["default"] = value
        stages = {"stages": service.samplers.describe_stages(), "max_stages": MAX_STAGES}
        combiners = service.samplers.combiners.describe()
        return _json({"default": default, "samplers": samplers, **stages, "combiners": combiners})

    @router.post("/tokenize", response_model=shapes.Tokens)
    async def tokenize(body: tokens.TokenizeRequest, request: Request) -> Response:
        """The ids of a prompt, or of a conversation in the chat template."""
        _choose_model(orchestrator, body)
        tokenizer, ticket = service.node.require_tokenizer("prompt"), _ticket(request)
        conversation = await ticket.run(body.conversation)

        def answer() -> Response:
            ids = tokens.tokenize(tokenizer, service.node.images, service.max_length, body, conversation)
            labels = openai_logprobs.labels(tokenizer, ids) if body.return_token_strs else None
            return _json({"count": len(ids), "max_model_len": service.max_length, "tokens": ids, "token_strs": labels})

        return await ticket.lanes.run(answer, ticket.pending.size, ticket.tenant, conversation.images)

    @router.post("/detokenize", response_model=shapes.Text)
    async def detokenize(body: tokens.DetokenizeRequest, request: Request) -> Response:
        """The text of ids, special tokens included."""
        _choose_model(orchestrator, body)
        tokenizer = service.node.require_tokenizer("tokens")
        return await _ticket(request).run(lambda: _json({"prompt": tokens.detokenize(tokenizer, body.tokens)}))


def _add_responses_routes(router: APIRouter, orchestrator: Orchestrator, config: ServerConfig) -> None:
    tenants = len(config.api_key) or 1
    stores = [ResponseStore(config.max_stored_bytes // tenants) for _ in range(tenants)]

    @router.post("/v1/responses", response_model=shapes.ModelResponse, responses={200: shapes.EVENTS})
    async def create_response(body: ResponsesRequest, request: Request) -> Response:
        """Writes the assistant's next turn, in OpenAI's Responses dialect."""
        _choose_model(orchestrator, body)
        ticket = _ticket(request)
        history = look_up(stores[ticket.tenant], body)
        count_as_body(request, history.stored_bytes)
        return await ticket.run(lambda: ResponsesReply(orchestrator, body, history, stores[ticket.tenant]))

    @router.get("/v1/responses/{response_id}", response_model=shapes.ModelResponse)
    async def retrieve_response(response_id: str, request: Request, stream: bool = False) -> Response:
        """A response that was stored under the same API key."""
        if stream:
            raise InvalidRequestError("stream: a stored response can only be retrieved whole", "stream")
        if (entry := stores[_ticket(request).tenant].get(response_id)) is None:
            raise not_found(404, "Response", response_id)
        return Response(entry.response, media_type="application/json")

    @router.delete("/v1/responses/{response_id}", response_model=shapes.Deleted)
    async def delete_response(response_id: str, request: Request) -> Response:
        if not stores[_ticket(request).tenant].delete(response_id):
            raise not_found(404, "Response", response_id)
        return _json({"id": response_id, "object": "response.deleted", "deleted": True})


def _add_messages_routes(router: APIRouter, orchestrator: Orchestrator) -> None:
    service = orchestrator.service
    refusals: dict[int | str, dict[str, Any]] = {
        status: described | {"model": shapes.AnthropicErrorReply} for status, described in router.responses.items()
    }

    @router.post("/v1/messages", response_model=shapes.AnthropicMessage, responses={200: shapes.EVENTS, **refusals})
    async def create_message(body: MessagesRequest, request: Request) -> Response:
        """Writes the assistant's next turn, in Anthropic's dialect."""
        _choose_model(orchestrator, body)
        return await _ticket(request).run(lambda: MessagesReply(orchestrator, body))

    @router.post("/v1/messages/count_tokens", response_model=shapes.TokenCount, responses=refusals)
    async def count_tokens(body: MessagesRequest, request: Request) -> Response:
        """The length of the prompt that the same body would make at /v1/messages."""
        _choose_model(orchestrator, body)
        tokenizer, ticket = service.node.require_tokenizer("messages"), _ticket(request)
        conversation = await ticket.run(body.conversation)

        def answer() -> Response:
            fields, names = body.sampling_fields()
            with renaming(names):
                SamplingParams(**fields)  # A value out of bounds is refused here as it is at /v1/messages.
            ids = conversation.encode(tokenizer, service.max_length, service.node.images)
            return _json({"input_tokens": len(ids)})

        return await ticket.lanes.run(answer, ticket.pending.size, ticket.tenant, conversation.images)


def _add_server_routes(router: APIRouter, orchestrator: Orchestrator, metrics: Metrics) -> None:
    @router.get("/", response_model=shapes.Greeting, responses={200: {"content": {"text/html": {}}}})
    async def root(request: Request) -> Response:
        """The playground for a browser, JetStream's greeting for anything else."""
        if "text/html" in request.headers.get("accept", ""):
            return playground.page()
        return JSONResponse({"message": "JetStream HTTP Server"}, headers={"Vary": "Accept"})

    for path in playground.FILES:
        router.add_route(path, playground.file)

    @router.get("/health", response_model=shapes.Health)
    async def health() -> Response:
        """200 while requests are accepted."""
        if not orchestrator.live:
            raise EngineError("the server is not accepting requests")
        return _json({"status": "ok"})

    @router.get("/v1/health", response_model=shapes.Liveness)
    async def jetstream_health() -> Response:
        """JetStream's route: always 200, with the state as a string."""
        return _json({"is_live": str(orchestrator.live)})

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus_metrics() -> Response:
        return Response(metrics.exposition(), media_type=CONTENT_TYPE)


def _describe_key(app: FastAPI) -> None:
    """Adds to the OpenAPI description, which FastAPI keeps, what `Gate` enforces."""
    description = app.openapi()
    description["components"]["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
    for path, operations in description["paths"].items():
        for operation in operations.values():
            operation["security"] = [] if path in OPEN_PATHS else [{"apiKey": []}]


def _choose_model(orchestrator: Orchestrator, body: ModelRequest) -> None:
    _check_model(orchestrator, body.model)
    own_names = orchestrator.service.node.names
    if isinstance(body, SamplingRequest | EmbeddingRequest) and body.model and body.model not in own_names:
        body.choose_adapter([body.model])


def _check_model(orchestrator: Orchestrator, name: str | None) -> None:
    service = orchestrator.service
    if name and name not in service.node.names and name not in service.adapters.named:
        message = f"the model {name[:200]!r} is not served here; ask for {service.name!r} or leave model out"
        raise errors.HttpError(404, message, param="model", code="model_not_found")


def _ticket(request: Request) -> Ticket:
    return request.scope["ticket"]


def _json(body: Any) -> Response:
    return Response(to_json(body), media_type="application/json")
