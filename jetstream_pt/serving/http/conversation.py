"""Turns OpenAI's messages and tools into the prompt that the model's chat template makes of them."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from jetstream_pt.errors import InvalidRequestError
from jetstream_pt.service.jobs import MAX_CHARACTERS_PER_TOKEN, MIN_CHARACTER_LIMIT
from jetstream_pt.serving.http.schemas import Conversation, Message, Tool, ToolCall
from jetstream_pt.text import Tokenizer
from jetstream_pt.text.reasoning import thinks
from jetstream_pt.text.tools_prompt import spell_out_tools

# Arguments of the renderer rather than variables of a template.
_RESERVED = frozenset({"self", "messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"})


def encode_conversation(
    tokenizer: Tokenizer, context: int, messages: Sequence[Message], tools: Sequence[Tool], options: Conversation
) -> list[int]:
    """The prompt's ids. Templates are slow and may be huge, so call this off the event loop."""
    template = tokenizer.chat_template or ""
    turns = [_turn(message, f"messages[{index}]") for index, message in enumerate(messages)]
    # `strict` is addressed to the server; a small model that sees it takes it for an argument.
    offered = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools]
    variables = _variables(template, options)
    check_size(len(json.dumps([turns, offered, variables], ensure_ascii=False)), context, "messages")
    if "tool_call" not in template:
        # Such a template would drop calls, and most likely the tools too, without a word.
        turns, offered = spell_out_tools(turns, offered), []
    return tokenizer.encode_chat(turns, offered or None, **variables)


def check_size(characters: int, context: int, field: str) -> None:
    """Refuses, without the cost of tokenizing it, a text that is far too long for the model."""
    limit = max(MIN_CHARACTER_LIMIT, MAX_CHARACTERS_PER_TOKEN * context)
    if characters > limit:
        message = f"{field}: {characters} characters; the limit for a context of {context} tokens is {limit}"
        raise InvalidRequestError(message, field)


def _turn(message: Message, where: str) -> dict[str, Any]:
    content = message.content
    if content is None and message.role != "assistant":
        raise InvalidRequestError(f"{where}.content is required in a {message.role} message", f"{where}.content")
    if message.tool_calls and message.role != "assistant":
        raise InvalidRequestError(f"{where}: only an assistant message has tool_calls", f"{where}.tool_calls")
    turn = {
        "role": "system" if message.role == "developer" else message.role,
        "content": "\n".join(part.text for part in content) if isinstance(content, list) else content or "",
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(message.tool_calls or ())]
        or None,
    }
    # Templates test whether a key is present.
    return {key: value for key, value in turn.items() if value is not None}


def _call(call: ToolCall, where: str) -> dict[str, Any]:
    try:
        arguments = from_json(call.function.arguments or "{}")  # Templates expect an object, not its text.
    except ValueError as error:
        field = f"{where}.function.arguments"
        raise InvalidRequestError(f"{field} is not valid JSON: {error}", field) from None
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _variables(template: str, options: Conversation) -> dict[str, Any]:
    variables = dict(options.chat_template_kwargs or {})
    for name in variables:
        if name in _RESERVED:
            raise InvalidRequestError(f"chat_template_kwargs cannot set {name!r}", "chat_template_kwargs")
    if options.continue_final_message:
        if options.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise InvalidRequestError(message, "continue_final_message")
        variables.update(continue_final_message=True, add_generation_prompt=False)
    elif options.add_generation_prompt is False:
        variables["add_generation_prompt"] = False
    if effort := options.reasoning_effort:
        if "reasoning_effort" in template:
            variables["reasoning_effort"] = effort
        elif effort == "none" and "enable_thinking" in template:
            variables["enable_thinking"] = False
        elif effort != "none" or thinks(template):
            message = f"this model's chat template has no way to set reasoning_effort to {effort!r}"
            raise InvalidRequestError(message, "reasoning_effort")
    return variables
