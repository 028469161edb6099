"""Log-probabilities in the three forms that clients read."""

import functools
from collections.abc import Sequence
from typing import Any

from jetstream_pt.errors import InvalidRequestError
from jetstream_pt.request import TokenLogprob
from jetstream_pt.text import Tokenizer

IMPOSSIBLE = -9999.0  # OpenAI's value for minus infinity, which JSON cannot spell.


class Spelling:
    """How a tokenizer's tokens are written on the wire."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self.label = functools.cache(self._label)

    def require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidRequestError("this request needs a tokenizer, and the model has none: set --tokenizer_path")
        return self._tokenizer

    def _label(self, token_id: int) -> str:
        raw = self.require_tokenizer().token_bytes(token_id)
        try:
            return raw.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            # As OpenAI writes part of a character. With U+FFFD, different alternatives would share one key.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def width(self, token_id: int) -> int:
        """How many characters of an answer begin in this token."""
        tokenizer = self.require_tokenizer()
        raw = b"" if tokenizer.is_special(token_id) else tokenizer.token_bytes(token_id)
        return sum(byte & 0xC0 != 0x80 for byte in raw)

    def for_chat(self, scored: TokenLogprob) -> dict[str, Any]:
        return {
            **self._entry(scored.token_id, scored.logprob),
            "top_logprobs": [self._entry(*top) for top in scored.top],
        }

    def for_completion(self, scored: TokenLogprob) -> dict[str, float]:
        """The alternatives and, as OpenAI has it, the token itself."""
        top: dict[str, float] = {}
        for token_id, logprob in (*scored.top, (scored.token_id, scored.logprob)):
            top.setdefault(self.label(token_id), finite(logprob))
        return top

    def for_prompt(self, prompt: Sequence[TokenLogprob | None]) -> list[dict[str, Any] | None]:
        """vLLM's `prompt_logprobs`. The rank of a token outside the alternatives is not known."""
        return [None if scored is None else self._ranked(scored) for scored in prompt]

    def _ranked(self, scored: TokenLogprob) -> dict[str, Any]:
        ranked = [(None, (scored.token_id, scored.logprob)), *enumerate(scored.top, 1)]
        return {
            str(token_id): {"logprob": finite(logprob), "rank": rank, "decoded_token": self.label(token_id)}
            for rank, (token_id, logprob) in ranked
        }

    def _entry(self, token_id: int, logprob: float) -> dict[str, Any]:
        raw = self.require_tokenizer().token_bytes(token_id)
        return {"token": self.label(token_id), "bytes": list(raw), "logprob": finite(logprob)}


def finite(logprob: float) -> float:
    return logprob if logprob > IMPOSSIBLE else IMPOSSIBLE
