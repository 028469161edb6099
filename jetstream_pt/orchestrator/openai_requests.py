"""OpenAI's completion and chat requests, which come over HTTP and in batch files."""

from typing import Annotated, Any, Literal

from pydantic import Field

from jetstream_pt import params
from jetstream_pt.errors import InvalidRequestError
from jetstream_pt.images.inputs import Detail
from jetstream_pt.orchestrator.bodies import BY_TYPE, Body, Items, Name, Object, OnlyFalse, OnlyTrue, ranged
from jetstream_pt.orchestrator.conversation import Conversation, Infill
from jetstream_pt.orchestrator.sampling_fields import ANY_OBJECT, Option, SamplingRequest

MAX_MESSAGES = 8192
MAX_TOOLS = 128

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# These tell a hosted service how to route, cache and bill a request.
SERVICE_FIELDS = frozenset({"prompt_cache_options", "prompt_cache_retention", "storage_routing"})


class StreamOptions(Body):
    include_usage: bool | None = None
    include_obfuscation: bool | None = Field(None, description="Chunks are never padded.")
    continuous_usage_stats: bool | None = Field(None, description="Put the usage so far in every chunk.")


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    schema_: Object | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="The schema is enforced either way.")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def answer_schema(self) -> Object | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = "response_format has a json_schema if, and only if, its type is 'json_schema'"
            raise InvalidRequestError(message, "response_format.json_schema")
        if self.json_schema and self.json_schema.schema_ is not None:
            return self.json_schema.schema_
        return None if self.type == "text" else ANY_OBJECT


class GenerationRequest(SamplingRequest):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    response_format: ResponseFormat | None = None

    user: str | None = Field(None, description="A label; it does not affect the answer.")
    skip_special_tokens: OnlyTrue | None = None
    include_stop_str_in_output: OnlyFalse | None = None

    def sampling_fields(self) -> tuple[dict[str, Any], dict[str, str]]:
        if self.stream_options is not None and not self.stream:
            raise InvalidRequestError("stream_options needs stream to be true", "stream_options")
        return super().sampling_fields()

    def _own_format(self) -> Option:
        return "json_schema", "response_format", self.response_format and self.response_format.answer_schema()


class CompletionRequest(GenerationRequest):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    echo: bool | None = None
    logprobs: int | None = ranged(0, params.MAX_LOGPROBS, "Alternatives to report beside each token.")
    add_special_tokens: bool | None = Field(None, description="Add the model's BOS. Default: to text, not to ids.")
    best_of: int | None = Field(None, description="Only the value of n.")
    suffix: str | None = Field(None, description="The text after the answer, for a model that fills in the middle.")

    @property
    def prompts(self) -> list[Any]:
        listed = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: list[Any] = list(self.prompt) if listed else [self.prompt]
        if not self.suffix:
            return prompts
        if self.echo or not isinstance(prompts[0], str):
            raise InvalidRequestError("suffix needs a prompt that is text, and cannot be combined with echo", "suffix")
        return [Infill(prompt, self.suffix) for prompt in prompts]

    @property
    def adds_bos(self) -> bool:
        """By default ids get none: evaluation harnesses count on their being scored exactly as sent."""
        is_text = isinstance(self.prompts[0], str | Infill)
        return is_text if self.add_special_tokens is None else self.add_special_tokens

    def _own_options(self) -> list[Option]:
        echoed = self.logprobs if self.echo else None
        if len({echoed, self.prompt_logprobs} - {None}) > 1:
            raise InvalidRequestError("with echo, prompt_logprobs must equal logprobs", "prompt_logprobs")
        return [("logprobs", "logprobs", self.logprobs), ("prompt_logprobs", "logprobs", echoed)]


class TextPart(Body):
    unsupported = frozenset({"input_audio", "file", "refusal"})
    ignored = frozenset({"annotations", "id", "index"})

    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: str = Field(description="A data URL; or a URL or path that the server's flags allow.")
    detail: Detail | None = None


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class FunctionCall(Body):
    name: str
    arguments: str
    parsed_arguments: Any = Field(None, description="Left in a message by the official client's parser.")


class MessageToolCall(Body):
    ignored = frozenset({"extra_content"})

    id: str | None = None
    index: int | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


class Message(Body):
    unsupported = frozenset({"audio", "function_call", "refusal", "images"})
    # Gateways repeat `reasoning_content` in forms of their own.
    ignored = frozenset({"annotations", "id", "reasoning_details", "reasoning_items", "thinking_blocks"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Annotated[TextPart | ImagePart, BY_TYPE]] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[MessageToolCall] | None = None
    tool_call_id: str | None = None
    parsed: Any = Field(None, exclude=True, description="Left in a message by the official client's parser.")


class Function(Body):
    name: Name
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class FunctionName(Body):
    name: Name


class NamedToolChoice(Body):
    type: Literal["function"]
    function: FunctionName


class TemplateOptions(Body):
    """The fields of `Conversation` that every dialect takes under the same name."""

    chat_template_kwargs: Object | None = Field(None, description="Variables for the template.")
    max_reasoning_tokens: int | None = ranged(0, params.MAX_INT, "Thinking is ended after so many tokens.")


class TemplateFields(TemplateOptions):
    """What a chat template is given besides the messages."""

    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Effort | None = None

    def conversation(self) -> Conversation:
        """Returns the conversation of a body that also has messages."""
        return Conversation(**self.model_dump(include=set(Conversation.__dataclass_fields__), exclude_none=True))


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class ChatRequest(GenerationRequest, TemplateFields):
    unsupported = GenerationRequest.unsupported | {
        *("audio", "function_call", "functions", "moderation", "web_search_options"),
        *("chat_template", "documents", "echo"),
    }
    ignored = SERVICE_FIELDS | {"prediction"}  # A prediction only hastens an answer.

    messages: Messages
    max_completion_tokens: int | None = ranged(0, params.MAX_INT)
    logprobs: bool | None = None
    top_logprobs: int | None = ranged(0, params.MAX_LOGPROBS)
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None

    metadata: Object | None = Field(None, description="Labels; they do not affect the answer.")
    safety_identifier: str | None = Field(None, description="A label; it does not affect the answer.")
    prompt_cache_key: str | None = Field(None, description="A routing hint; this server has one cache.")
    modalities: Items[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None
    service_tier: Literal["auto", "default", "flex", "scale", "priority", "fast"] | None = Field(
        None, description="This server has one tier."
    )
    store: bool | None = Field(None, description="Only /v1/responses keeps answers.")

    def _own_options(self) -> list[Option]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise InvalidRequestError("max_tokens and max_completion_tokens differ; keep one", "max_tokens")
        return [
            ("max_tokens", "max_completion_tokens", self.max_completion_tokens),
            ("logprobs", "top_logprobs", (self.top_logprobs or 0) if self.logprobs else None),
        ]
