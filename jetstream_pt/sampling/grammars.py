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

if TYPE_CHECKING:
    from jetstream_pt.text import Tokenizer

MAX_WHITESPACE = 24  # Between two JSON tokens: room to indent, but not to pad for ever, as greedy models will.
MAX_NESTING = 64  # Of brackets in a regex or grammar.
_CACHED_GRAMMARS = 32
_MESSAGE_CHARS = 300
_SPECIAL = b"\xff"  # llguidance's mark on a token that is not text.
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

        If the grammar has outgrown its limits only EOS is allowed, and the next `advance` raises.
        """
        words = mask_row.view(np.uint32)
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(words)]
        words[: len(allowed)] = allowed
        words[len(allowed) :] = 0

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
        except Exception as error:  # The GBNF converter raises plain Exception.
            raise InvalidRequestError(f"{field} is not valid: {_one_line(str(error))}", field) from error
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
        self.eos_token_id = eos_ids[0]
        self.tokens = [b""] * vocab_size  # A model may have more rows than its tokenizer has tokens.
        self.special_token_ids = []
        for token in range(vocab_size):
            if token >= tokenizer.vocab_size or token in eos_ids or tokenizer.is_special(token):
                self.special_token_ids.append(token)
                self.tokens[token] = b"<[%d]>" % token
            else:
                self.tokens[token] = tokenizer.token_bytes(token)
        self._ids = {piece: token for token, piece in enumerate(self.tokens)}
        for token in self.special_token_ids:
            if self._ids.get(self.tokens[token]) == token:
                del self._ids[self.tokens[token]]
        self._longest = max(map(len, self._ids), default=1)

    def __call__(self, text: bytes | str) -> list[int]:
        """Text that the grammar forces, as the longest tokens that spell it exactly."""
        data = text.encode() if isinstance(text, str) else text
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
    """A request's constraint as an llguidance grammar."""
    if field == "json_schema":
        schema = json.loads(source)
        schema.pop("x-guidance", None)
        whitespace = rf"[\x20\x0A\x09]{{1,{MAX_WHITESPACE}}}"
        return llguidance.LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_pattern": whitespace})
    if field == "choice":
        return llguidance.grammar_from("choice", json.dumps(source))
    if field == "regex":
        return llguidance.LLMatcher.grammar_from_regex(source)
    is_gbnf = re.search(r"^[ \t]*[\w-]+[ \t]*::=", source, re.MULTILINE)
    return llguidance.grammar_from("gbnf", source) if is_gbnf else llguidance.LLMatcher.grammar_from_lark(source)


def _one_line(message: str) -> str:
    return " ".join(message.split())[:_MESSAGE_CHARS]
