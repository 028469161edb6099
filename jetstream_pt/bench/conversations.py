"""Reads prompts and their reference answers from JSON or JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jetstream_pt.errors import ConfigError

MAX_FILE_BYTES = 4 << 30
_SPEAKERS = {"human": "human", "user": "human", "gpt": "gpt", "chatgpt": "gpt", "assistant": "gpt"}
_TURN_KEYS = (("from", "value"), ("role", "content"))
_PAIR_KEYS = (("input", "output"), ("question", "response"))
_SURROGATES = re.compile("[\ud800-\udfff]")
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")


class Pair(NamedTuple):
    prompt: str
    answer: str
    starter: str
    place: int


def read_pairs(path: str) -> list[Pair]:
    """The first exchange of each record. A conversation with fewer than two turns has none."""
    pairs = []
    for index, record in enumerate(_records(Path(path).expanduser())):
        turns = _turns(record)
        if turns is None:
            raise ConfigError(
                f"record {index + 1} of {path} needs `conversations` (a list of `from` and `value`), "
                "`messages` (of `role` and `content`), or `input` and `output`, as text"
            )
        turns = [(speaker, text) for speaker, text in turns if speaker != "system"]
        if len(turns) >= 2:
            # Scraped conversations hold halves of emoji, which no tokenizer takes.
            prompt, answer = (_SURROGATES.sub("\ufffd", text) for _, text in turns[:2])
            pairs.append(Pair(prompt, answer, _SPEAKERS.get(turns[0][0], turns[0][0]), index))
    return pairs


def _turns(record: Any) -> list[tuple[str, str]] | None:
    """(speaker, text) of each turn, or None if the record has no shape that we know."""
    if not isinstance(record, dict):
        return None
    if pair := _texts(record, _PAIR_KEYS):
        return [("human", pair[0]), ("gpt", pair[1])]
    messages = record.get("conversations", record.get("messages"))
    if not isinstance(messages, list):
        return None
    # Three turns hold a system message and an exchange; later ones may be tool calls without text.
    turns = []
    for message in messages[:3]:
        if turn := _texts(message, _TURN_KEYS):
            turns.append((turn[0].strip().lower(), turn[1]))
        elif len(turns) < 2:
            return None
    return turns


def _texts(record: Any, spellings: tuple[tuple[str, str], ...]) -> tuple[str, str] | None:
    for first, second in spellings if isinstance(record, dict) else ():
        if isinstance(record.get(first), str) and isinstance(record.get(second), str):
            return record[first], record[second]
    return None


def _records(path: Path) -> Iterator[Any]:
    """The items of a JSON list, or JSON values one after another."""
    text = _read_text(path)
    decoder, position = json.JSONDecoder(strict=False), 0
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path} is not JSON or JSON Lines: {error.msg} at line {error.lineno}") from None
        except (RecursionError, ValueError):
            raise ConfigError(f"{path} holds JSON that is nested too deeply, or a number that is too long") from None
        yield from value if isinstance(value, list) else [value]


def _read_text(path: Path) -> str:
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise ConfigError(f"{path} has {size} bytes; the limit is {MAX_FILE_BYTES}")
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith(b"\x80"):
        raise ConfigError(
            f"{path} is a pickle, and loading one runs its code: if you trust it, convert it with "
            "pandas.read_pickle(...).to_json(..., orient='records')"
        )
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (see byte {error.start}): save it as UTF-8") from None
