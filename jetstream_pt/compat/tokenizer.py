"""A tokenizer with JetStream's methods."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jetstream_pt.errors import InvalidRequestError
from jetstream_pt.text import Tokenizer

_LENGTHS = tuple(1 << power for power in range(4, 25))


class TokenizerParameters(NamedTuple):
    path: str
    extra_ids: int = 0


class PaddingTokenizer:
    pad_id = 0  # The engine never reads padding.

    def __init__(self, tokenizer: Tokenizer, eos_id: int, stop_tokens: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self.bos_id = tokenizer.bos_id
        self.eos_id = eos_id
        self.stop_tokens = set(stop_tokens)

    def encode(
        self,
        s: str,
        is_bos: bool = True,
        prefill_lengths: Sequence[int] | None = None,
        max_prefill_length: int | None = None,
        jax_padding: bool = True,
    ) -> tuple[Any, int]:
        """The ids, padded to the shortest of the lengths that holds them, and their number."""
        ids = self._tokenizer.encode(s, add_bos=is_bos)
        lengths = prefill_lengths or _LENGTHS
        longest = max_prefill_length or max(lengths)
        if len(ids) > longest:
            raise InvalidRequestError(f"the prompt has {len(ids)} tokens, and the longest prefill is {longest}", "s")
        padded = np.zeros(min(length for length in (*lengths, longest) if length >= len(ids)), np.int32)
        padded[: len(ids)] = ids
        return jnp.asarray(padded) if jax_padding else padded, len(ids)

    def decode(self, token_ids: Iterable[int], is_streaming: bool = False) -> str:
        """With `is_streaming` the ids continue a text, so their first space is kept."""
        ids = map(int, token_ids)
        if is_streaming:
            return b"".join(map(self._tokenizer.token_bytes, ids)).decode(errors="replace")
        return self._tokenizer.decode(ids)
