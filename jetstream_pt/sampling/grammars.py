"""Structured output: a schema, regex, choice or grammar as a mask of the tokens allowed at each step."""

import functools
import json
import re
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Self

import llguidance
import numpy as np

from jetstream_pt.errors import InvalidRequestError, SamplerError
from jetstream_pt.params import CONSTRAINTS, SamplingParams
from jetstream_pt.sampling.grammar_trial import tried_grammar

if TYPE_CHECKING:
    from jetstream_pt.text import Tokenizer

MAX_WHITESPACE = 24  # Between two JSON tokens: room to indent, but not to pad for ever, as greedy models will.
_CACHED_GRAMMARS = 32
_MESSAGE_CHARS = 300
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Constraint:
    """One answer's place in its grammar. Once the grammar is complete, only an EOS token is allowed."""

    def __init__(self, matcher: llguidance.LLMatcher, eos_ids: Collection[int]) -> None:
        self._matcher = matcher
        self._eos_ids = eos_ids

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._eos_ids)

    def fill(self, mask_row: np.ndarray) -> None:
        """Writes a bit for each token into 32-bit words, lowest first. Other threads run meanwhile.

        If the grammar has outgrown its limits, anything but EOS is allowed and the next `advance` raises.
        """
        words = mask_row.view(np.uint32)
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(words)]
        words[: len(allowed)] = allowed
        words[len(allowed) :] = 0
        if self._matcher.is_error():  # It now allows only EOS, which would pass a broken answer off as complete.
            np.invert(words, out=words)

    def advance(self, token_id: int) -> None:
        ends = token_id in self._eos_ids and not self._matcher.is_error() and self._matcher.is_accepting()
        if not ends and not self._matcher.consume_token(token_id):
            raise SamplerError(f"the grammar failed at token {token_id}: {_one_line(self._matcher.get_error())}")


class Grammars:
    """Compiles requests' constraints for one vocabulary. Any thread may call it; none waits for another's grammar."""

    def __init__(self, tokenizer: "Tokenizer", vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = sorted(token for token in eos_ids if 0 <= token < vocab_size)
        self._lock = threading.Lock()
        self._vocabulary: llguidance.LLTokenizer | None = None
        self._start = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._copying = threading.Lock()

    def compile(self, params: SamplingParams) -> Constraint | None:
        """The constraint at the start of an answer, or None if the request has none."""
        for field in CONSTRAINTS:
            if (source := getattr(params, field)) is not None:
                start = self._start(field, source)
                with self._copying:  # A matcher takes one caller at a time.
                    return start.copy()
        return None

    def _compile(self, field: str, source: Any) -> Constraint:
        if not self._eos_ids:
            raise InvalidRequestError(f"{field} needs an EOS token to end the answer, and the model has none", field)
        try:
            grammar = _translate(field, source)
        except ValueError as error:
            raise InvalidRequestError(f"{field} cannot be compiled: {_one_line(str(error))}", field) from error
        matcher = llguidance.LLMatcher(self._load_vocabulary(), grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # The first mask is the slow one, and finds a grammar that nothing can satisfy.
        if matcher.is_error():
            raise InvalidRequestError(f"{field} cannot be compiled: {_one_line(matcher.get_error())}", field)
        if warnings := matcher.get_grammar_warnings():
            raise InvalidRequestError(f"{field} cannot be enforced in full: {_one_line(warnings[0])}", field)
        return Constraint(matcher, self._eos_ids)

    def _load_vocabulary(self) -> llguidance.LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                table = _TokenTable(self._tokenizer, self._vocab_size, self._eos_ids)
                self._vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(table), eos_token=self._eos_ids)
            return self._vocabulary


class _TokenTable:
    """A vocabulary in the form llguidance reads, made from token bytes alone so that any tokenizer will do."""

    bos_token_id = None

    def __init__(self, tokenizer: "Tokenizer", vocab_size: int, eos_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos_ids[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(vocab_size)]  # Empty past the tokenizer's end.
        self.special_token_ids = []
        self._ids: dict[bytes, int] = {}
        for token, piece in enumerate(self.tokens):
            if token in eos_ids or (piece and tokenizer.is_special(token)):
                self.special_token_ids.append(token)
            elif piece:
                self._ids[piece] = token
        self._longest = max(map(len, self._ids), default=1)

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for text that the grammar forces: the model's own if they spell it exactly, else the longest."""
        usual = self._tokenizer.encode(data.decode(errors="replace"), add_bos=False)
        pieces = [self._tokenizer.token_bytes(token) for token in usual]
        if b"".join(pieces) == data and [self._ids.get(piece) for piece in pieces] == usual:
            return usual
        tokens, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + self._longest), start, -1)
            end = next((end for end in ends if data[start:end] in self._ids), None)
            if end is None:
                break
            tokens.append(self._ids[data[start:end]])
            start = end
        return tokens


def _translate(field: str, source: Any) -> str:
    """A request's constraint as an llguidance grammar that is safe to compile."""
    if field == "json_schema":
        schema = json.loads(source)
        schema.pop("x-guidance", None)  # Its options could switch keywords off.
        whitespace = rf"[\x20\x0A\x09]{{1,{MAX_WHITESPACE}}}"
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_pattern": whitespace})
        return tried_grammar("llguidance", grammar)
    if field == "choice":
        # As one terminal, many choices cost the parser no more than one.
        return tried_grammar("lark", f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, source))}")
    if field == "regex":
        return tried_grammar("regex", source)
    if source.lstrip().startswith("{"):
        raise ValueError("it must be Lark or GBNF; a JSON schema goes in json_schema")
    is_gbnf = re.search(r"^[ \t]*[\w-]+[ \t]*::=", source, re.MULTILINE)
    return tried_grammar("gbnf" if is_gbnf else "lark", source)


def _one_line(message: str) -> str:
    message = " ".join(message.replace("<non-verbose/>", "").partition("<backtrace>")[0].split())
    return "no text satisfies it" if message.startswith("NoExtension") else message[:_MESSAGE_CHARS]
