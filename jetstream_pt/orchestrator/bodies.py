"""What every dialect's request bodies are built from."""

import difflib
import functools
import json
from typing import Annotated, Any, ClassVar, Literal, NoReturn, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    model_validator,
)
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

from jetstream_pt.validation import show

_Item = TypeVar("_Item")
# Stop at the first bad item: a million wrong ids would otherwise build a million errors.
Items = Annotated[list[_Item], Field(fail_fast=True)]
Object = dict[str, Any]
Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]
# Clients and gateways put these on objects of every kind. Prefixes are cached here whether or not they are marked.
_IGNORED_EVERYWHERE = frozenset({"cache_control", "prompt_cache_breakpoint", "provider_specific_fields"})


def ranged(low: float, high: float, description: str | None = None) -> Any:
    """Declares an optional number whose bounds appear in the OpenAPI description; `SamplingParams` enforces them."""
    return Field(None, description=description, json_schema_extra={"minimum": low, "maximum": high})


def _exactly(expected: bool | int) -> BeforeValidator:
    """Even a strict `Literal` takes 0 for false and false for 0, and its message spells them as Python does."""

    def check(value: Any) -> Any:
        if value != expected or isinstance(value, bool) != isinstance(expected, bool):
            raise PydanticCustomError("literal_error", "Input should be {expected}", {"expected": json.dumps(expected)})
        return value

    return BeforeValidator(check)


OnlyFalse = Annotated[Literal[False], _exactly(False)]
OnlyTrue = Annotated[Literal[True], _exactly(True)]
OnlyZero = Annotated[Literal[0], _exactly(0)]


class Body(BaseModel):
    """A JSON object with these fields, in exactly these types. Any other field must be null, which asks for nothing."""

    model_config = ConfigDict(
        strict=True, extra="forbid", allow_inf_nan=False, json_schema_extra={"additionalProperties": {"type": "null"}}
    )
    unsupported: ClassVar[frozenset[str]] = frozenset()  # Fields that the dialect has, and this server does not.
    ignored: ClassVar[frozenset[str]] = frozenset()  # Bookkeeping, which cannot change the answer.

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = _wire_names(cls)
        for name, value in data.items():
            if name in known or value is None or name in cls.ignored or name in _IGNORED_EVERYWHERE:
                continue
            if name not in cls.unsupported:
                close = difflib.get_close_matches(name[:64], known, n=1, cutoff=0.75)
                hint = f"; did you mean {close[0]!r}?" if close else ""
                _refuse(name, f"unknown field{hint}", "unknown_parameter")
            if value != []:
                _refuse(name, "not supported by this server", "unsupported_parameter")
        return {name: value for name, value in data.items() if name in known}


@functools.cache
def _wire_names(body: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in body.model_fields.items())


def _refuse(name: str, problem: str, code: str) -> NoReturn:
    raise PydanticCustomError("other_field", "{problem}", {"problem": problem, "name": name[:64], "code": code})


def _union_by_type(union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    members = get_args(union) or (union,)
    fields = {body.__name__: body.model_fields["type"] for body in members}
    # One member's type may be optional, which makes it the default.
    literals = {tag: f.annotation if f.is_required() else get_args(f.annotation)[0] for tag, f in fields.items()}
    tags = {kind: tag for tag, literal in literals.items() for kind in get_args(literal)}
    default = next((kind for kind, tag in tags.items() if not fields[tag].is_required()), None)

    def check(value: Any) -> Any:
        if not isinstance(value, dict):
            raise PydanticCustomError("model_type", "Input should be an object")
        kind = default if value.get("type") is None else value["type"]
        if kind is None:
            _refuse("type", "is required", "missing_required_parameter")
        if not isinstance(kind, str) or kind not in tags:
            problem = f"{show(kind)} is not supported by this server, which takes {', '.join(map(repr, tags))}"
            _refuse("type", problem, "unsupported_value")
        return value | {"type": kind}

    choices = {body.__name__: handler.generate_schema(body) for body in members}
    tagged = core_schema.tagged_union_schema(choices, lambda value: tags[value["type"]])
    return core_schema.no_info_before_validator_function(check, tagged)


# Annotates a union of bodies that their field `type` tells apart. Any other type is refused by name.
BY_TYPE = GetPydanticSchema(_union_by_type)


class ModelRequest(Body):
    model: str | None = Field(None, description="The served model; may be left out.")
