"""What a request may ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. None means unset: the server's flags decide, then the model's generation config."""

    max_tokens: int | None = None  # Unset runs to a stop token or the end of the context.
    n: int = 1
    seed: int | None = None

    sampler: str | None = None
    sampler_params: Mapping[str, Any] | None = None
    temperature: float | None = None
    top_k: int | None = None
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

    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF.

    priority: int = 0  # Lower is served sooner.
    cache_salt: str = ""
