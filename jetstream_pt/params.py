"""What a request may ask for, and the limits on it."""

import dataclasses
import difflib
import json
import numbers
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from jetstream_pt.errors import InvalidRequestError

MAX_INT = 2**31 - 1  # Counts and ids are int32 on the device.
MIN_SEED, MAX_SEED = -(2**63), 2**64 - 1  # Clients send both signed and unsigned 64-bit seeds.
MAX_SAMPLES = 128
MAX_TEMPERATURE = 1000.0
MIN_REPETITION_PENALTY, MAX_REPETITION_PENALTY = 0.01, 100.0
MAX_PENALTY = 2.0
MAX_BIAS = 100.0
MAX_BIASED_TOKENS = 512
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKEN_IDS = 64
MAX_SAMPLER_PARAMS = 64
MAX_NAME_CHARS = 64
MAX_SALT_CHARS = 1024
MAX_GRAMMAR_CHARS = 256 * 1024  # For a schema, regex or grammar, and for all choices together.
MAX_SCHEMA_DEPTH = 64
MAX_CHOICES = 4096

CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")

_NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 0, MAX_INT),
    "n": (int, 1, MAX_SAMPLES),
    "seed": (int, MIN_SEED, MAX_SEED),
    "temperature": (float, 0, MAX_TEMPERATURE),
    "top_k": (int, -1, MAX_INT),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, MIN_REPETITION_PENALTY, MAX_REPETITION_PENALTY),
    "presence_penalty": (float, -MAX_PENALTY, MAX_PENALTY),
    "frequency_penalty": (float, -MAX_PENALTY, MAX_PENALTY),
    "min_tokens": (int, 0, MAX_INT),
    "ignore_eos": (bool, False, True),
    "logprobs": (int, 0, MAX_LOGPROBS),
    "prompt_logprobs": (int, 0, MAX_LOGPROBS),
    "priority": (int, -MAX_INT, MAX_INT),
}
_TEXTS = {
    "sampler": MAX_NAME_CHARS,
    "regex": MAX_GRAMMAR_CHARS,
    "grammar": MAX_GRAMMAR_CHARS,
    "cache_salt": MAX_SALT_CHARS,
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. None means unset: the server's flags decide, then the model's generation config.

    Values are checked and frozen on construction, so instances can be hashed, pickled and shared.
    """

    max_tokens: int | None = None  # Unset runs to a stop token or the end of the context.
    n: int = 1
    seed: int | None = None

    sampler: str | None = None
    sampler_params: Mapping[str, Any] | None = None
    temperature: float | None = None
    top_k: int | None = None  # 0 and -1 keep every token.
    top_p: float | None = None
    min_p: float | None = None

    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None

    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    min_tokens: int = 0
    ignore_eos: bool = False

    logprobs: int | None = None  # Alternatives to report beside each sampled token; 0 is the token alone.
    prompt_logprobs: int | None = None

    json_schema: Mapping[str, Any] | str | None = None  # Held as JSON text.
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF.

    priority: int = 0  # Lower is served sooner.
    cache_salt: str = ""

    def __post_init__(self) -> None:
        for name, default in _DEFAULTS.items():
            value = getattr(self, name)
            if value is not default:
                object.__setattr__(self, name, default if value is None else _conform(name, value))
        if self.top_k == -1:
            object.__setattr__(self, "top_k", 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            _refuse("min_tokens", f"is {self.min_tokens}, above max_tokens of {self.max_tokens}")
        given = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            _refuse(given[1], f"cannot be combined with {given[0]}")
        if given and self.ignore_eos:
            _refuse("ignore_eos", f"cannot be combined with {given[0]}, which ends the answer with an EOS token")

    @property
    def constrained(self) -> bool:
        """Whether the answer must follow a schema, regex, choice or grammar."""
        return any(getattr(self, name) is not None for name in CONSTRAINTS)

    def to_json(self) -> dict[str, Any]:
        """The fields that are set, as plain JSON values."""
        changed = {name: value for name, default in _DEFAULTS.items() if (value := getattr(self, name)) != default}
        return json.loads(json.dumps(changed))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`, for a JSON object from anywhere: an unknown name is refused."""
        if not isinstance(fields, Mapping):
            raise InvalidRequestError(f"sampling parameters must be an object, not {_show(fields)}")
        for name in fields:
            if name not in _DEFAULTS:
                shown = str(name)[:MAX_NAME_CHARS]
                close = difflib.get_close_matches(shown, _DEFAULTS, n=1)
                hint = f"; did you mean {close[0]!r}?" if close else ""
                raise InvalidRequestError(f"unknown sampling parameter {shown!r}{hint}", shown)
        return cls(**fields)


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(SamplingParams)}


class _FrozenDict(dict[Any, Any]):
    """Unlike a mapping proxy, this can be hashed, pickled and dumped as JSON."""

    def _immutable(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("sampling parameters cannot be changed; use dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _immutable

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def check_number(field: str, value: Any, kind: type, low: float, high: float) -> Any:
    """`value` as a plain int, float or bool within inclusive bounds. `field` may be a path such as "a.b"."""
    is_bool = isinstance(value, bool | np.bool_)
    wanted = {int: numbers.Integral, float: numbers.Real, bool: object}[kind]
    if is_bool != (kind is bool) or not isinstance(value, wanted):
        noun = {int: "an integer", float: "a number", bool: "true or false"}[kind]
        _refuse(field, f"must be {noun}, not {_show(value)}")
    number: Any = value.item() if isinstance(value, np.generic) else value
    if not low <= number <= high:  # NaN fails this too.
        first, last = (bound if isinstance(bound, int) else f"{bound:g}" for bound in (low, high))
        _refuse(field, f"must be from {first} to {last}, not {_show(number)}")
    return kind(number)


def _conform(name: str, value: Any) -> Any:
    if name in _NUMBERS:
        return check_number(name, value, *_NUMBERS[name])
    if name in _TEXTS:
        return _text(name, value, _TEXTS[name])
    return _CONTAINERS[name](value)


def _refuse(field: str, problem: str) -> NoReturn:
    raise InvalidRequestError(f"{field} {problem}", field.split(".")[0].split()[0])


def _show(value: Any) -> str:
    """A short, single-line form of anything."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a {value.bit_length()}-bit integer"
    return " ".join(reprlib.repr(value).splitlines())


def _text(field: str, value: Any, limit: int) -> str:
    if not isinstance(value, str):
        _refuse(field, f"must be a string, not {_show(value)}")
    if len(value) > limit:
        _refuse(field, f"has {len(value)} characters; the limit is {limit}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        _refuse(field, f"is not valid Unicode: it has a lone surrogate at character {error.start}")
    return str(value)


def _entries(field: str, value: Any, limit: int) -> Iterable[Any]:
    listed = isinstance(value, Sequence | set | frozenset) or (isinstance(value, np.ndarray) and value.ndim == 1)
    if not listed or isinstance(value, str | bytes):
        _refuse(field, f"must be a list, not {_show(value)}")
    if len(value) > limit:
        _refuse(field, f"has {len(value)} entries; the limit is {limit}")
    return value


def _items(field: str, value: Any, limit: int) -> Iterable[tuple[Any, Any]]:
    if not isinstance(value, Mapping):
        _refuse(field, f"must be an object, not {_show(value)}")
    if len(value) > limit:
        _refuse(field, f"has {len(value)} entries; the limit is {limit}")
    return value.items()


def _sampler_params(value: Any) -> Mapping[str, Any]:
    params = {}
    for name, item in _items("sampler_params", value, MAX_SAMPLER_PARAMS):
        if not _text("sampler_params name", name, MAX_NAME_CHARS).isidentifier():
            _refuse("sampler_params name", f"must be an identifier, not {_show(name)}")
        params[name] = item.item() if isinstance(item, np.generic) else item
        if not isinstance(params[name], int | float):
            _refuse(f"sampler_params.{name}", f"must be a number, true or false, not {_show(item)}")
    return _FrozenDict(params)


def _logit_bias(value: Any) -> Mapping[int, float]:
    biases = {}
    for key, bias in _items("logit_bias", value, MAX_BIASED_TOKENS):
        spelt = isinstance(key, str) and key.isascii() and key.isdigit() and len(key) <= len(str(MAX_INT))
        token = check_number("logit_bias id", int(key) if spelt else key, int, 0, MAX_INT)  # JSON keys are strings.
        if token in biases:
            _refuse("logit_bias", f"names id {token} twice")
        biases[token] = check_number(f"logit_bias of id {token}", bias, float, -MAX_BIAS, MAX_BIAS)
    return _FrozenDict(biases)


def _stop(value: Any) -> tuple[str, ...]:
    entries = _entries("stop", [value] if isinstance(value, str) else value, MAX_STOP_STRINGS)
    strings = tuple(_text("stop entry", entry, MAX_STOP_CHARS) for entry in entries)
    if "" in strings:
        _refuse("stop", "holds an empty string, which would match before any text")
    return strings


def _stop_token_ids(value: Any) -> tuple[int, ...]:
    entries = _entries("stop_token_ids", value, MAX_STOP_TOKEN_IDS)
    return tuple(check_number("stop_token_ids entry", entry, int, 0, MAX_INT) for entry in entries)


def _choice(value: Any) -> tuple[str, ...]:
    entries = _entries("choice", value, MAX_CHOICES)
    choices = tuple(_text("choice entry", entry, MAX_GRAMMAR_CHARS) for entry in entries)
    if not choices:
        _refuse("choice", "must hold at least one string")
    if (size := sum(map(len, choices))) > MAX_GRAMMAR_CHARS:
        _refuse("choice", f"has {size} characters in all; the limit is {MAX_GRAMMAR_CHARS}")
    return choices


def _json_schema(value: Any) -> str:
    too_deep = f"is nested more than {MAX_SCHEMA_DEPTH} levels deep"
    if isinstance(value, str):
        text = _text("json_schema", value, MAX_GRAMMAR_CHARS)
        try:
            value = json.loads(text)
        except RecursionError:
            _refuse("json_schema", too_deep)
        except ValueError as error:
            _refuse("json_schema", f"is not JSON: {error}")
    if not isinstance(value, Mapping):
        _refuse("json_schema", f"must be an object, not {_show(value)}")
    level: list[Any] = [value]
    count = 0
    for _ in range(MAX_SCHEMA_DEPTH):
        if (count := count + sum(map(len, level))) > MAX_GRAMMAR_CHARS:  # Each value takes at least a character.
            _refuse("json_schema", f"has more than {MAX_GRAMMAR_CHARS} characters")
        children = (child for node in level for child in (node.values() if isinstance(node, Mapping) else node))
        level = [child for child in children if isinstance(child, Mapping | list | tuple)]
    if level:
        _refuse("json_schema", too_deep)
    try:
        text = json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False, default=_plain)
    except (TypeError, ValueError) as error:
        _refuse("json_schema", f"is not JSON: {error}")
    return _text("json_schema", text, MAX_GRAMMAR_CHARS)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"it holds a {type(value).__name__}")


_CONTAINERS = {
    "sampler_params": _sampler_params,
    "logit_bias": _logit_bias,
    "stop": _stop,
    "stop_token_ids": _stop_token_ids,
    "choice": _choice,
    "json_schema": _json_schema,
}
