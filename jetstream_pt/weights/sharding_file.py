"""Reads a sharding file: a flat YAML mapping from a weight's name to an axis."""

import codecs
import logging
import os
import re
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from jetstream_pt.errors import ConfigError
from jetstream_pt.weights import files

logger = logging.getLogger(__name__)

MAX_BYTES = 1 << 20  # Naming every tensor and scale of a 126-layer model takes 100 kB.
MAX_NAME_LENGTH = 200

_REPLICATED = ("-1", "null", "~", "", "none", "replicated")
# What word processors and web pages make of spaces, hyphens and quotes.
_PLAIN = str.maketrans(
    dict.fromkeys("\t\u00a0\u202f\u3000", " ")
    | dict.fromkeys("\u2212\u2013\u2011", "-")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\ufeff\u200b\x1a", "")
)


class Entry(NamedTuple):
    name: str
    axis: int | None  # None replicates.
    line: int


def default_folder() -> Path:
    """Inside the package, or beside it in a checkout that has no symbolic links."""
    package = Path(__file__).resolve().parents[1]
    inside = package / "default_shardings"
    return inside if inside.is_dir() else package.parent / "default_shardings"


def locate(path: str) -> str:
    """`default_shardings/llama.yaml` is found from any directory, unless a file of that name is there."""
    path = os.path.expanduser(path)
    if os.path.exists(path) or Path(path).parent not in (Path("default_shardings"), Path()):
        return path
    shipped = default_folder() / Path(path).name
    if not shipped.is_file():
        names = ", ".join(sorted(file.name for file in default_folder().glob("*.yaml")))
        raise ConfigError(f"--sharding_config: there is no file {path}; default_shardings holds {names}")
    return str(shipped)


def read_entries(path: str) -> list[Entry]:
    text = _decode(files.read_bytes(path, MAX_BYTES)).translate(_PLAIN)
    # The mapping is flat, so indentation means nothing; and a name holds no colon, so `name:0` has one reading.
    lines = [re.sub(r":(?=[-\w])", ": ", line.strip(), count=1) for line in re.split(r"\r\n|\r|\n", text)]
    text = "\n".join(lines)
    try:
        scalars = list(_scalars(text, path))
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        line = mark.line + 1 if mark else 1
        raise ConfigError(f"{path}:{line}: expected `name: axis`, but this is not YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}:{line}: this is not a text file: it holds character {error.character:#x}") from None
    entries = []
    for (name, line), (value, _) in zip(scalars[::2], scalars[1::2], strict=True):
        if len(name) > MAX_NAME_LENGTH:
            raise ConfigError(f"{path}:{line}: a name may have {MAX_NAME_LENGTH} characters, not {len(name)}")
        replicated = value.strip().lower() in _REPLICATED
        if not replicated and not re.fullmatch(r"\+?[0-9]{1,9}", value.strip()):
            raise ConfigError(
                f"{path}:{line}: the axis of {name!r} must be 0 or more, or -1 to replicate, not {reprlib.repr(value)}"
            )
        entries.append(Entry(name.strip(), None if replicated else int(value), line))
    if not entries:
        raise ConfigError(f"{path} has no entries; see default_shardings/llama.yaml for the format")
    return entries


def warn_of_no_effect(path: str, entries: Sequence[Entry]) -> None:
    """For lines that ask a vector to lie otherwise than the kernels hold it."""
    if entries:
        logger.warning(
            "%s: scales and biases lie with their weight and norms are replicated, so these lines have no effect: %s",
            path,
            ", ".join(f"{entry.line} ({entry.name})" for entry in sorted(entries, key=lambda entry: entry.line)),
        )


def _decode(data: bytes) -> str:
    # Names and axes are ASCII, so a byte that does not decode can only matter by making a name unknown.
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32", "replace")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-le" if data[0] else "utf-16-be", "replace")
    return data.decode("utf-8", "replace")


def _events(text: str) -> Iterator[Any]:
    loader = yaml.SafeLoader(text)
    try:
        while loader.check_event():
            yield loader.get_event()
    except (ValueError, OverflowError):  # PyYAML passes on what `int` and `chr` raise.
        raise yaml.MarkedYAMLError(problem="a number is too large", problem_mark=loader.get_mark()) from None


def _scalars(text: str, path: str) -> Iterator[tuple[str, int]]:
    """Names and values in turn, with their lines. Nesting is refused at once, so an alias is only ever a scalar."""
    anchors: dict[str, str] = {}
    inside = False
    for event in _events(text):
        line = event.start_mark.line + 1
        if isinstance(event, yaml.MappingStartEvent) and not inside:
            inside = True
        elif isinstance(event, yaml.MappingEndEvent):
            inside = False
        elif isinstance(event, yaml.ScalarEvent) and inside:
            anchors[event.anchor or ""] = event.value
            yield event.value, line
        elif isinstance(event, yaml.AliasEvent) and inside:
            if event.anchor not in anchors:
                raise ConfigError(f"{path}:{line}: alias *{event.anchor} does not refer to an axis")
            yield anchors[event.anchor], line
        elif isinstance(event, yaml.NodeEvent) and getattr(event, "value", None) != "":
            raise ConfigError(f"{path}:{line}: expected `name: axis`, with one number for the axis")
