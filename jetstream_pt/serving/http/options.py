"""Translates a request's options into `SamplingParams`."""

from typing import Any, NamedTuple

from jetstream_pt.errors import InvalidRequestError
from jetstream_pt.params import SamplingParams
from jetstream_pt.serving.http.exchange import renaming
from jetstream_pt.serving.http.schemas import GenerationRequest, SamplingFields

_SAME_NAME = tuple(SamplingFields.model_fields)
_ANY_OBJECT = {"type": "object"}


class Option(NamedTuple):
    """A value for the field `name` of `SamplingParams`, which the request gave as `wire_name`."""

    name: str
    value: Any
    wire_name: str


def sampling_params(request: GenerationRequest, *options: Option | None) -> tuple[SamplingParams, dict[str, str]]:
    """The parameters, and the request's own names for those it spells differently."""
    if request.stream_options is not None and not request.stream:
        raise InvalidRequestError("stream_options needs stream to be true", "stream_options")
    fields = {name: getattr(request, name) for name in _SAME_NAME}
    wire_names = {}
    for name, value, wire_name in filter(None, options):
        fields[name] = value
        if wire_name != name:
            wire_names[name] = wire_name
    with renaming(wire_names):
        return SamplingParams(**{name: value for name, value in fields.items() if value is not None}), wire_names


def constraint(request: GenerationRequest) -> Option | None:
    """The one format that the answer must have, however it was asked for."""
    options = [
        Option("json_schema", _response_schema(request), "response_format"),
        Option("json_schema", request.guided_json, "guided_json"),
        Option("regex", request.guided_regex, "guided_regex"),
        Option("choice", request.guided_choice, "guided_choice"),
        Option("grammar", request.guided_grammar, "guided_grammar"),
    ]
    if outputs := request.structured_outputs:
        options += [
            Option("json_schema", outputs.json_, "structured_outputs.json"),
            Option("json_schema", _ANY_OBJECT if outputs.json_object else None, "structured_outputs.json_object"),
            Option("regex", outputs.regex, "structured_outputs.regex"),
            Option("choice", outputs.choice, "structured_outputs.choice"),
            Option("grammar", outputs.grammar, "structured_outputs.grammar"),
        ]
    given = [option for option in options if option.value is not None]
    if len(given) > 1:
        first, second = given[0].wire_name, given[1].wire_name
        raise InvalidRequestError(f"{first} and {second} both set the answer's format; keep one", second)
    return given[0] if given else None


def _response_schema(request: GenerationRequest) -> dict[str, Any] | None:
    wanted = request.response_format
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        message = "response_format has a json_schema if, and only if, its type is 'json_schema'"
        raise InvalidRequestError(message, "response_format.json_schema")
    if wanted.json_schema is not None and wanted.json_schema.schema_ is not None:
        return wanted.json_schema.schema_
    return None if wanted.type == "text" else _ANY_OBJECT
