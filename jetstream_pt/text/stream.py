"""Text from tokens, one at a time."""

import codecs
from collections.abc import Sequence

from jetstream_pt.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """Turns the tokens that follow a prompt into text that never has to be taken back.

    Two things wait: the bytes of an unfinished character, and an ending that could grow into a stop string.
    Both are bounded, so a token costs the same however long the answer is.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop = tuple(filter(None, stop))
        self._held = ""
        self._utf8 = _Utf8Decoder(errors="replace")
        # A prompt given as ids may end inside a character, at most three bytes in; the answer completes it.
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, prompt_ids[-3:])))

    def push(self, token_id: int, can_stop: bool = True) -> str:
        """The text that this token makes safe to send. Without `can_stop`, a stop string it completes is plain text."""
        if self.stopped or self._tokenizer.is_special(token_id):
            return ""
        fresh = self._utf8.decode(self._tokenizer.token_bytes(token_id))
        if not self._stop or not fresh:
            return fresh
        text = self._held + fresh
        end = self._first_match(text) if can_stop else None
        if end is not None:
            self.stopped, self._held = True, ""
            return text[:end]
        end = self._first_partial_match(text)
        self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        """What was held for a stop string that never came. An unfinished character is dropped."""
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> int | None:
        """Where the stop string that ends soonest begins, so that the cut does not depend on token boundaries."""
        matches = [
            (start + len(stop), start)
            for stop in self._stop
            if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        return min(matches)[1] if matches else None

    def _first_partial_match(self, text: str) -> int:
        """Where the longest ending that is a proper prefix of a stop string begins."""
        first = len(text)
        for stop in self._stop:
            start = text.find(stop[0], max(0, len(text) - len(stop) + 1), first)
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1, first)
            if start >= 0:
                first = start
        return first
