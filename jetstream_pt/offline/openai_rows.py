"""Conversations and the bodies of OpenAI's batch format, read by the HTTP server's own rules."""

from typing import Any

import pydantic

from jetstream_pt.errors import InvalidRequestError
from jetstream_pt.service import Service
from jetstream_pt.serving.http.conversation import encode_conversation
from jetstream_pt.serving.http.options import Option, constraint, sampling_params
from jetstream_pt.serving.http.schemas import ChatRequest, CompletionRequest, Message

_ROUTES: dict[str, type[ChatRequest | CompletionRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
}
# These shape the server's reply, and an output row has one shape.
_SERVER_ONLY = ("stream", "echo", "best_of", "tool_choice", "parallel_tool_calls", "return_token_ids")


def read_body(service: Service, url: Any, body: Any, system_prompt: str) -> tuple[Any, dict[str, Any], bool]:
    """The prompt, the sampling parameters that the body sets, and whether to add BOS."""
    if not isinstance(url, str) or url not in _ROUTES:
        raise InvalidRequestError(f"url must be {' or '.join(_ROUTES)}, not {str(url)[:64]!r}", "url")
    try:
        request = _ROUTES[url].model_validate(_without_null_fields(body))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = [*first["loc"], *filter(None, [first.get("ctx", {}).get("name")])]
        raise InvalidRequestError(f"{'.'.join(map(str, place)) or 'body'}: {first['msg']}") from None
    for name in _SERVER_ONLY:
        value = getattr(request, name, None)
        if value not in (None, "auto") and value is not (name == "parallel_tool_calls"):
            raise InvalidRequestError(f"{name} works only on the server, not in a batch", name)

    prompt: Any
    if isinstance(request, ChatRequest):
        if request.top_logprobs and not request.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        limits = {request.max_tokens, request.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise InvalidRequestError("max_tokens and max_completion_tokens differ; keep one", "max_tokens")
        limit, logprobs = next(iter(limits), None), (request.top_logprobs or 0) if request.logprobs else None
        prompt, add_bos = _chat_prompt(service, request, system_prompt), False
    else:
        prompt, limit, logprobs = request.prompt, request.max_tokens, request.logprobs
        add_bos = isinstance(prompt, str) if request.add_special_tokens is None else request.add_special_tokens
    options = Option("max_tokens", limit, "max_tokens"), Option("logprobs", logprobs, "logprobs"), constraint(request)
    params, _ = sampling_params(request, *options)
    # A value that equals SamplingParams' default, such as n=1, must still override the job's.
    names = {*params.to_json(), *request.model_fields_set} - {"max_tokens", "logprobs"}
    asked = {name: getattr(params, name, None) for name in names} | {"max_tokens": limit, "logprobs": logprobs}
    return prompt, {name: value for name, value in asked.items() if value is not None}, add_bos


def _without_null_fields(body: Any) -> Any:
    """In Parquet every row's struct has the fields of all the others, as nulls."""
    if not isinstance(body, dict):
        return body
    return {name: value for name, value in body.items() if value is not None}


def _chat_prompt(service: Service, request: ChatRequest, system_prompt: str) -> list[int]:
    if service.tokenizer is None:
        raise InvalidRequestError("chat needs a tokenizer, and this model has none: set --tokenizer_path", "messages")
    messages = list(request.messages)
    if system_prompt and messages[0].role not in ("system", "developer"):
        messages.insert(0, Message.model_validate({"role": "system", "content": system_prompt}))
    return encode_conversation(service.tokenizer, service.max_length, messages, request.tools or [], request)
