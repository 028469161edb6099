"""`/v1/chat/completions`."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from jetstream_pt.errors import InvalidRequestError
from jetstream_pt.request import Delta
from jetstream_pt.serving.http.conversation import encode_conversation
from jetstream_pt.serving.http.exchange import Order
from jetstream_pt.serving.http.logprobs import Spelling
from jetstream_pt.serving.http.options import Option, constraint, sampling_params
from jetstream_pt.serving.http.reply import Choice, Reply
from jetstream_pt.serving.http.schemas import ChatRequest, NamedToolChoice
from jetstream_pt.serving.orchestrator import Orchestrator
from jetstream_pt.text.reasoning import THINK_CLOSE, THINK_OPEN, ReasoningParser, thinks
from jetstream_pt.text.tools import CALL_CLOSE, CALL_OPEN, PYTHON_TAG, CallPiece, ToolCallParser
from jetstream_pt.text.tools_prompt import call_grammar, optional_call_grammar

_PROMPT_TAIL = 16  # Tokens: enough to hold an opening think tag spelt a byte at a time.


async def chat(orchestrator: Orchestrator, spelling: Spelling, request: ChatRequest) -> Reply:
    tokenizer = spelling.require_tokenizer()
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    limit = Option("max_tokens", request.max_tokens, "max_tokens")
    if request.max_completion_tokens is not None:
        if request.max_tokens not in (None, request.max_completion_tokens):
            raise InvalidRequestError("max_tokens and max_completion_tokens differ; keep one", "max_tokens")
        limit = Option("max_tokens", request.max_completion_tokens, "max_completion_tokens")
    tools = [] if request.tool_choice == "none" else request.tools or []
    answer_format = _tool_constraint(request, constraint(request))
    # A format holds from the first token, which leaves no room for thinking.
    reasons = answer_format is None and thinks(tokenizer.chat_template)
    if answer_format is None and any(tool.function.strict for tool in tools):
        answer_format = Option(
            "grammar", optional_call_grammar([tool.function.model_dump() for tool in tools]), "tools"
        )
    logprobs = Option("logprobs", request.top_logprobs or 0, "top_logprobs") if request.logprobs else None
    params, wire_names = sampling_params(request, limit, logprobs, answer_format)
    context = orchestrator.service.max_length
    prompt = await asyncio.to_thread(encode_conversation, tokenizer, context, request.messages, tools, request)

    tail = "".join(map(spelling.label, prompt[-_PROMPT_TAIL:])) if reasons else ""
    tags = {*((THINK_OPEN, THINK_CLOSE) if reasons else ()), *((CALL_OPEN, CALL_CLOSE, PYTHON_TAG) if tools else ())}
    names = {tool.function.name for tool in tools}

    def make_choice(index: int, prompt_ids: Sequence[int]) -> Choice:
        reasoning = ReasoningParser(tail) if reasons else None
        calls = ToolCallParser(names, parallel=request.parallel_tool_calls is not False) if tools else None
        return ChatChoice(index, request, spelling, prompt_ids, reasoning, calls, tags)

    order = Order([prompt], params, add_bos=False, wire_names={**wire_names, "prompt": "messages"})
    return Reply(orchestrator, order, request, make_choice, chat=True)


def _tool_constraint(request: ChatRequest, answer_format: Option | None) -> Option | None:
    """The constraint that `tool_choice` and the answer's format make together."""
    choice = request.tool_choice or "auto"
    functions = [tool.function.model_dump() for tool in request.tools or ()]
    if len({function["name"] for function in functions}) < len(functions):
        raise InvalidRequestError("two tools have the same name", "tools")
    parallel = request.parallel_tool_calls is not False
    if isinstance(choice, NamedToolChoice):
        functions, parallel = [function for function in functions if function["name"] == choice.function.name], False
        if not functions:
            raise InvalidRequestError(
                f"tool_choice names {choice.function.name!r}, which is not in tools", "tool_choice"
            )
    elif choice == "required" and not functions:
        raise InvalidRequestError("tool_choice 'required' needs at least one tool", "tool_choice")
    if choice == "none" or not functions or (choice == "auto" and answer_format is None):
        return answer_format

    schema = None
    if answer_format is not None:
        name, schema, wire_name = answer_format
        if name != "json_schema":
            raise InvalidRequestError(f"{wire_name} leaves no way to call a tool; set tool_choice to 'none'", wire_name)
        try:
            schema = from_json(schema) if isinstance(schema, str) else schema
        except ValueError as error:
            raise InvalidRequestError(f"{wire_name} is not valid JSON: {error}", wire_name) from None
        if not isinstance(schema, dict):
            raise InvalidRequestError(f"{wire_name} must be a JSON object", wire_name)
    grammar = call_grammar(functions, parallel=parallel, answer=schema if choice == "auto" else None)
    return Option("grammar", grammar, "tools")


class ChatChoice(Choice):
    """Sorts an answer into reasoning, content and tool calls."""

    def __init__(
        self,
        index: int,
        request: ChatRequest,
        spelling: Spelling,
        prompt_ids: Sequence[int],
        reasoning_parser: ReasoningParser | None,
        call_parser: ToolCallParser | None,
        tags: set[str],
    ) -> None:
        super().__init__()
        self._index, self._request, self._spelling, self._prompt_ids = index, request, spelling, prompt_ids
        self._reasoning_parser, self._call_parser, self._tags = reasoning_parser, call_parser, tags
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._pieces: list[CallPiece] = []
        self._token_ids: list[int] = []
        self._logprobs: list[dict[str, Any]] = []
        self._finish_reason: str | None = None
        self._begun = False

    def feed(self, delta: Delta) -> None:
        request, spelling, token_id, text = self._request, self._spelling, delta.token_id, delta.text
        if delta.prompt is not None:
            if request.return_token_ids:
                self.shared["prompt_token_ids"] = self._prompt_ids
            if request.prompt_logprobs is not None:
                self.shared["prompt_logprobs"] = spelling.for_prompt(delta.prompt.logprobs or ())
        if token_id is not None:
            if request.return_token_ids:
                self._token_ids.append(token_id)
            # Some tokenizers mark the tags as special, and special tokens are left out of the text.
            if (
                self._tags
                and spelling.label(token_id) in self._tags
                and spelling.require_tokenizer().is_special(token_id)
            ):
                text += spelling.label(token_id)
        if delta.logprob is not None:
            self._logprobs.append(spelling.for_chat(delta.logprob))
        self._finish_reason = delta.finish_reason

        if self._reasoning_parser is not None:
            reasoning, text = self._reasoning_parser.push(text)
            if delta.finish_reason:
                more_reasoning, more_text = self._reasoning_parser.flush()
                reasoning, text = reasoning + more_reasoning, text + more_text
            self._reasoning.append(reasoning)
        if self._call_parser is not None:
            text, pieces = self._call_parser.push(text)
            if delta.finish_reason:
                more_text, more_pieces = self._call_parser.flush()
                text, pieces = text + more_text, pieces + more_pieces
            self._pieces += pieces
            if delta.finish_reason == "stop" and self._call_parser.calls:
                self._finish_reason = "tool_calls"
        self._content.append(text)

    def take(self, streamed: bool) -> dict[str, Any] | None:
        content, reasoning = "".join(self._content), "".join(self._reasoning)
        message: dict[str, Any] = {"content": content} if content else {}
        if not self._begun:
            self._begun = True
            message = {"role": "assistant", "content": content or (None if self._pieces else ""), "refusal": None}
        if reasoning:  # Clients are divided between the two names.
            message["reasoning"] = message["reasoning_content"] = reasoning
        if self._pieces:
            message["tool_calls"] = _wire_calls(self._pieces, streamed)
        if not (message or self._finish_reason or self._logprobs or self._token_ids):
            return None
        choice: dict[str, Any] = {
            "index": self._index,
            "delta" if streamed else "message": message,
            "logprobs": {"content": self._logprobs, "refusal": None} if self._request.logprobs else None,
            "finish_reason": self._finish_reason,
        }
        if self._request.return_token_ids:
            choice["token_ids"] = self._token_ids
        self._content, self._reasoning, self._pieces, self._token_ids, self._logprobs = [], [], [], [], []
        return choice


def _wire_calls(pieces: Sequence[CallPiece], streamed: bool) -> list[dict[str, Any]]:
    calls: dict[int, dict[str, Any]] = {}
    for index, name, arguments in pieces:
        if name is not None:
            function = {"name": name, "arguments": ""}
            calls[index] = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        calls.setdefault(index, {"function": {"arguments": ""}})["function"]["arguments"] += arguments
    return [{"index": index, **call} if streamed else call for index, call in calls.items()]
