"""The body of `POST /v1/messages` and of its `count_tokens`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from jetstream_pt import params
from jetstream_pt.errors import InvalidRequestError
from jetstream_pt.orchestrator.bodies import BY_TYPE, Body, Items, Name, Object, OnlyFalse, ranged
from jetstream_pt.orchestrator.conversation import Conversation
from jetstream_pt.orchestrator.dialects.messages_content import MessageParam, TextBlock, Texts, system_turns, to_turns
from jetstream_pt.orchestrator.dialects.turn_request import TurnRequest
from jetstream_pt.orchestrator.openai_requests import MAX_MESSAGES, MAX_TOOLS, Effort
from jetstream_pt.orchestrator.sampling_fields import Option


class ClientTool(Body):
    """A tool that the client runs. Anthropic's own have other types, and are refused."""

    ignored = frozenset({"allowed_callers"})

    type: Literal["custom"] | None = None
    name: Name
    description: str | None = None
    input_schema: Object
    input_examples: Items[Object] | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = Field(None, description="Stream the input as written, valid JSON or not.")
    defer_loading: OnlyFalse | None = None

    def as_function(self) -> dict[str, Any]:
        schema = self.input_schema | {"examples": self.input_examples} if self.input_examples else self.input_schema
        function = {"name": self.name, "description": self.description, "parameters": schema, "strict": self.strict}
        return {"type": "function", "function": function}


class ModeChoice(Body):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool | None = None


class ToolChoice(Body):
    type: Literal["tool"]
    name: Name
    disable_parallel_tool_use: bool | None = None


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = ranged(0, params.MAX_INT)
    display: Literal["summarized", "omitted"] | None = Field(None, description="Thinking is shown whole, or omitted.")


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: Object = Field(alias="schema")


class OutputConfig(Body):
    unsupported = frozenset({"task_budget"})

    effort: Effort | None = None
    format: OutputFormat | None = None


class KeepThinking(Body):
    """The one edit of the context that asks for nothing. Claude Code sends it."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Body):
    edits: Items[Annotated[KeepThinking, BY_TYPE]] | None = None


class MessagesRequest(TurnRequest):
    unsupported = TurnRequest.unsupported | {"compaction", "container", "fallbacks", "mcp_servers", "thread"}
    ignored = frozenset({"metadata", "service_tier", "inference_geo", "speed", "diagnostics", "anthropic_version"})
    names: ClassVar = {"reasoning_effort": "output_config.effort"}

    messages: Annotated[Items[MessageParam], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Texts | None = None
    stop_sequences: Items[str] | None = None
    tools: Annotated[Items[Annotated[ClientTool, BY_TYPE]], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Annotated[ModeChoice | ToolChoice, BY_TYPE] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="The earlier name of output_config.format.")
    context_management: ContextManagement | None = None

    def conversation(self) -> Conversation:
        turns = system_turns(self.system)
        for index, message in enumerate(self.messages):
            turns += to_turns(message, f"messages[{index}]")
        if len(turns) > MAX_MESSAGES:
            raise InvalidRequestError(f"messages comes to {len(turns)} turns; the limit is {MAX_MESSAGES}", "messages")
        last, fields = self.messages[-1], dict[str, Any]()
        if last.role == "assistant" and last.content and isinstance(last.content[-1], str | TextBlock):
            fields["continue_final_message"] = not turns[-1].get("tool_calls") or None
        if choice := self.tool_choice:
            mode = "required" if choice.type == "any" else choice.type
            fields["tool_choice"] = {"function": {"name": choice.name}} if isinstance(choice, ToolChoice) else mode
            fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
        if thinking := self.thinking:
            fields["thinking"] = thinking.type != "disabled"
            if thinking.budget_tokens is not None:
                fields["max_reasoning_tokens"] = self._one(
                    "thinking.budget_tokens", thinking.budget_tokens, "max_reasoning_tokens"
                )
        tools = [tool.as_function() for tool in self.tools or ()]
        effort = self.output_config and self.output_config.effort
        return self._conversation(messages=turns, tools=tools, reasoning_effort=effort, **fields)

    def _own_options(self) -> list[Option]:
        return [("stop", "stop_sequences", self._one("stop_sequences", self.stop_sequences, "stop"))]

    def _own_format(self) -> Option:
        given = self._one("output_config.format", self.output_config and self.output_config.format, "output_format")
        name = "output_config.format" if given else "output_format"
        given = given or self.output_format
        return "json_schema", name, given and given.schema_
