"""The body of `POST /v1/responses`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from jetstream_pt import params
from jetstream_pt.errors import InvalidRequestError
from jetstream_pt.orchestrator.bodies import BY_TYPE, Body, Items, Name, Object, OnlyFalse, OnlyZero, ranged
from jetstream_pt.orchestrator.conversation import Conversation
from jetstream_pt.orchestrator.dialects.responses_items import InputMessage, Item, ItemReference, full_name, to_turns
from jetstream_pt.orchestrator.dialects.turn_request import Turn, TurnRequest
from jetstream_pt.orchestrator.openai_requests import (
    MAX_MESSAGES,
    MAX_TOOLS,
    SERVICE_FIELDS,
    Effort,
    Function,
    JsonSchema,
)
from jetstream_pt.orchestrator.sampling_fields import ANY_OBJECT, Option

LOGPROBS = "message.output_text.logprobs"


def _typed_reference(item: Any) -> Any:
    """A reference may leave out its type, as a message may. It is the item that has only an id."""
    bare = isinstance(item, dict) and "id" in item and item.keys() <= {"id", "type"} and item.get("type") is None
    return item | {"type": "item_reference"} if bare else item


InputItem = Annotated[Item | ItemReference, BY_TYPE, BeforeValidator(_typed_reference)]


class FunctionTool(Function):
    ignored = frozenset({"allowed_callers", "output_schema"})

    type: Literal["function"]
    defer_loading: OnlyFalse | None = None


class NamespaceTool(Body):
    """A group of functions. The model sees each as `namespace__name`, and the group's description in the first."""

    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Annotated[Items[Annotated[FunctionTool, BY_TYPE]], Field(max_length=MAX_TOOLS)]


class FunctionChoice(Body):
    type: Literal["function"]
    name: Name


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class TextOptions(Body):
    format: Annotated[PlainFormat | SchemaFormat, BY_TYPE] | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Body):
    unsupported = frozenset({"experimental"})
    ignored = frozenset({"summary", "generate_summary"})  # The reasoning itself is returned.

    effort: Effort | None = None
    context: Literal["auto", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class ResponsesRequest(TurnRequest):
    unsupported = TurnRequest.unsupported | {"conversation", "prompt", "context_management", "moderation"}
    ignored = SERVICE_FIELDS | {
        *("user", "safety_identifier", "prompt_cache_key", "service_tier", "client_metadata", "stream_options"),
        "max_tool_calls",  # It counts calls of hosted tools only.
    }
    names: ClassVar = {"messages": "input", "reasoning_effort": "reasoning.effort"}

    input: str | Annotated[Items[InputItem], Field(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = Field(None, description="Keep the response for later requests. Default: true.")
    max_output_tokens: int | None = ranged(0, params.MAX_INT)
    tools: Annotated[Items[Annotated[FunctionTool | NamespaceTool, BY_TYPE]], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Annotated[FunctionChoice, BY_TYPE] | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    metadata: Object | None = Field(None, max_length=64, description="Labels, which the response repeats.")

    include: Items[str] | None = Field(None, description=f"Anything but {LOGPROBS}.")
    top_logprobs: OnlyZero | None = None
    background: OnlyFalse | None = None
    truncation: Literal["disabled"] | None = None

    def functions(self) -> Iterator[tuple[NamespaceTool | None, FunctionTool]]:
        """Yields each function that is offered, after its namespace."""
        for tool in self.tools or ():
            yield from ((tool, each) for each in tool.tools) if isinstance(tool, NamespaceTool) else [(None, tool)]

    def items(self) -> Sequence[Item | ItemReference]:
        return [InputMessage(role="user", content=self.input)] if isinstance(self.input, str) else self.input or ()

    def conversation(self, turns: list[Turn] | None = None) -> Conversation:
        """Returns the conversation. A caller that has a store gives its `turns`, with those that were stored."""
        if turns is None:
            items = [item for item in self.items() if not isinstance(item, ItemReference)]
            if self.previous_response_id or len(items) < len(self.items()):
                field = "previous_response_id" if self.previous_response_id else "input"
                raise InvalidRequestError(f"{field} refers to a stored response, which only the server has", field)
            turns = to_turns(items)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not system and not turns:
            raise InvalidRequestError("input is required", "input")
        functions = list(self.functions())
        for name, count, limit in (("input", len(turns), MAX_MESSAGES), ("tools", len(functions), MAX_TOOLS)):
            if count > limit:
                raise InvalidRequestError(f"{name} comes to {count} entries in all; the limit is {limit}", name)
        choice = self.tool_choice
        return self._conversation(
            messages=system + turns,
            tools=[_tool(*each) for each in functions],
            tool_choice={"function": {"name": choice.name}} if isinstance(choice, FunctionChoice) else choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning and self.reasoning.effort,
        )

    def _own_options(self) -> list[Option]:
        if LOGPROBS in (self.include or ()):
            raise InvalidRequestError(f"include: {LOGPROBS!r} is not supported: use /v1/chat/completions", "include")
        name = "max_output_tokens"
        return [("max_tokens", name, self._one(name, self.max_output_tokens, "max_tokens"))]

    def _own_format(self) -> Option:
        match self.text and self.text.format:
            case SchemaFormat(schema_=None):
                raise InvalidRequestError("text.format.schema is required", "text.format.schema")
            case SchemaFormat(schema_=schema):
                return "json_schema", "text.format", schema
            case PlainFormat(type="json_object"):
                return "json_schema", "text.format", ANY_OBJECT
        return "json_schema", "text.format", None


def _tool(namespace: NamespaceTool | None, tool: FunctionTool) -> dict[str, Any]:
    function = {name: getattr(tool, name) for name in Function.model_fields}
    if namespace:
        function["name"] = full_name(namespace.name, tool.name)
        # Said once: a long description before each of many functions would fill the context.
        if tool is namespace.tools[0] and namespace.description:
            function["description"] = f"{namespace.description}\n\n{tool.description or ''}".rstrip()
    return {"type": "function", "function": function}
