"""Turns a prompt and its parameters into requests that the engine can serve, or says why not."""

import dataclasses
import hashlib
import itertools
import operator
import random
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from jetstream_pt.config import EngineConfig
from jetstream_pt.engine.sizes import Limits
from jetstream_pt.errors import InvalidRequestError
from jetstream_pt.params import SamplingParams
from jetstream_pt.request import Request
from jetstream_pt.sampling import Constraint, Grammars, SamplerSet
from jetstream_pt.text import Tokenizer
from jetstream_pt.weights import ModelSource

# Text is refused untokenized past this many characters per token of context, or the floor if that is more.
MAX_CHARACTERS_PER_TOKEN = 32
MIN_CHARACTER_LIMIT = 1 << 20

_SEED_BITS = 63


@dataclass(frozen=True, eq=False)
class Job:
    """A prompt with its `n` samples, checked and ready to submit once."""

    prompt_ids: tuple[int, ...]
    params: SamplingParams
    requests: tuple[Request, ...]
    constraints: tuple[Constraint | None, ...]


class JobMaker:
    """Thread-safe. The slow parts of admission, tokenizing and compiling a grammar, run on the caller's thread."""

    def __init__(
        self, config: EngineConfig, source: ModelSource, tokenizer: Tokenizer | None, samplers: SamplerSet
    ) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._samplers = samplers
        self._vocab_size = source.config.vocab_size
        eos_ids = {*source.eos_ids, *(tokenizer.eos_ids if tokenizer else ())}
        self.eos_ids = frozenset(token for token in eos_ids if token < self._vocab_size)
        self._grammars = Grammars(tokenizer, self._vocab_size, self.eos_ids) if tokenizer else None
        self._ids = itertools.count()
        self._seeds = random.Random(config.seed)

    def make(
        self, prompt: str | Sequence[int], params: SamplingParams, limits: Limits, *, add_bos: bool, jetstream: bool
    ) -> Job:
        params = self._samplers.resolve(params, jetstream=jetstream)
        if params.n > (most := self._config.max_queued_requests):
            raise InvalidRequestError(f"n is {params.n}, and --max_queued_requests is {most}", "n")
        ids = self._encode(prompt, add_bos, limits.max_length)
        max_tokens = self._answer_room(len(ids), params, limits)
        if params.stop and self._tokenizer is None:
            raise _no_tokenizer("stop")
        constraint = self.constraint(params)
        if params.seed is None:
            params = dataclasses.replace(params, seed=self._seeds.getrandbits(_SEED_BITS))

        request_ids = [next(self._ids) for _ in range(params.n)]
        stop_ids = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else self.eos_ids)
        salt: str | None = f"shared:{params.cache_salt}"
        if not self._config.enable_prefix_caching:
            # The samples still share their prompt's pages, under a salt that no other job has.
            salt = f"job:{request_ids[0]}" if params.n > 1 else None
        requests = tuple(
            Request(request_id, ids, _sample_params(params, sample), max_tokens, stop_ids, salt)
            for sample, request_id in enumerate(request_ids)
        )
        self._samplers.record(requests[0])  # What cannot be recorded is refused here, not on the device thread.
        return Job(ids, params, requests, tuple(constraint and constraint.copy() for _ in requests))

    def constraint(self, params: SamplingParams) -> Constraint | None:
        fields = [name for name in ("json_schema", "regex", "choice", "grammar") if getattr(params, name) is not None]
        if not fields:
            return None
        if self._grammars is None:
            raise _no_tokenizer(fields[0])
        return self._grammars.compile(params)

    def _encode(self, prompt: str | Sequence[int], add_bos: bool, context: int) -> tuple[int, ...]:
        if isinstance(prompt, str):
            ids = self._tokenize(prompt, add_bos, context) if prompt else []
        else:
            try:
                if isinstance(prompt, bytes | bytearray | Mapping | Set):
                    raise TypeError
                ids = [operator.index(token) for token in prompt]
            except TypeError:
                raise InvalidRequestError("the prompt must be text or a list of token ids", "prompt") from None
            if ids and add_bos and self._tokenizer:
                ids = list(self._tokenizer.with_bos(ids))
        if not ids:
            raise InvalidRequestError("the prompt is empty: it has 0 tokens and needs at least 1", "prompt")
        for token in (min(ids), max(ids)):
            if not 0 <= token < self._vocab_size:
                message = f"token id {token} in the prompt is outside the vocabulary of {self._vocab_size}"
                raise InvalidRequestError(f"{message} (0 to {self._vocab_size - 1})", "prompt")
        return tuple(ids)

    def _tokenize(self, text: str, add_bos: bool, context: int) -> list[int]:
        if self._tokenizer is None:
            raise _no_tokenizer("prompt")
        limit = max(MIN_CHARACTER_LIMIT, MAX_CHARACTERS_PER_TOKEN * context)
        if len(text) > limit:
            message = f"the prompt has {len(text)} characters; the limit for a context of {context} tokens is {limit}"
            raise InvalidRequestError(message, "prompt")
        return self._tokenizer.encode(text, add_bos=add_bos)

    def _answer_room(self, length: int, params: SamplingParams, limits: Limits) -> int:
        """The most tokens to generate. An answer that reaches the end of the context ends there."""
        context, pool, longest = limits.max_length, limits.capacity, self._config.context_length
        if longest is not None and length > longest:
            raise InvalidRequestError(f"the prompt has {length} tokens, and --context_length is {longest}", "prompt")
        if params.max_tokens == 0 and length <= min(context, pool):
            return 1  # A job that only scores its prompt still draws a token, which is never reported or stored.
        if length >= context:
            message = f"the prompt has {length} tokens, and the context of {context} must also hold an answer"
            raise InvalidRequestError(message, "prompt")
        wanted = pool - length if params.max_tokens is None else params.max_tokens
        room = max(1, min(wanted, context - length))
        if length + room > pool:
            message = f"{length} prompt tokens and {room} to generate can never fit the cache of {pool} tokens"
            raise InvalidRequestError(message, "prompt" if length >= pool else "max_tokens")
        if params.min_tokens > room:
            message = f"min_tokens is {params.min_tokens}, but only {room} fit after a prompt of {length} tokens"
            raise InvalidRequestError(message, "min_tokens")
        return room


def _sample_params(params: SamplingParams, sample: int) -> SamplingParams:
    """The first sample is what n=1 gives. The others' seeds are hashed, so that nearby seeds share no samples."""
    if sample == 0:
        return params
    digest = hashlib.blake2b(f"{params.seed}:{sample}".encode(), digest_size=8).digest()
    return dataclasses.replace(params, seed=int.from_bytes(digest) >> (64 - _SEED_BITS), prompt_logprobs=None)


def _no_tokenizer(field: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field} needs a tokenizer, and this model has none: set --tokenizer_path", field)
