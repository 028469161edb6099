"""Output rows as JSON Lines, and those lines as Parquet."""

import base64
import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jetstream_pt.errors import ConfigError
from jetstream_pt.offline.journal import replacing
from jetstream_pt.offline.readers import MAX_COLUMNS, Row, parquet_batches, plain_name
from jetstream_pt.offline.rows import ANSWER_COLUMNS, Answer, answer_schema, kept_name

_GROUP_ROWS = 4096
_GROUP_BYTES = 16 << 20
_MISFITS = (ValueError, TypeError, OverflowError, OSError)


def output_row(number: int, row: Row, answer: Answer, unit: str) -> dict[str, Any]:
    """The input's columns and the answer's. Without an id of its own, a row gets its number, from 0."""
    columns = {kept_name(name, row.columns): value for name, value in row.columns.items()}
    given = (value for wanted in ("id", "custom_id") for name, value in columns.items() if plain_name(name) == wanted)
    if "error" in answer:
        answer = {"error": f"{unit} {row.line}: {answer['error']}"}
    return {"id": next(given, number), **columns, **answer}


def json_line(row: Mapping[str, Any]) -> bytes:
    try:
        text = json.dumps(row, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        text = json.dumps(_plain(row), ensure_ascii=False)
    # Some readers end a line at these. Half of a surrogate pair has no UTF-8 form, but it has a JSON escape.
    text = text.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")
    return text.encode(errors="backslashreplace") + b"\n"


def _plain(value: Any) -> Any:
    """What JSON can hold of a value from Parquet."""
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if value is None or isinstance(value, str | int):
        return value
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def write_parquet(lines: Path, output: Path, original: Path | None) -> None:
    """Converts in constant memory, and replaces `output` in one step. A Parquet `original` gives its own columns."""
    import pyarrow as pa
    import pyarrow.parquet

    answers = answer_schema()
    kept = next(parquet_batches(original), None) if original else None
    originals = {} if kept is None else {kept_name(name, kept.schema.names): name for name in kept.schema.names}
    types = _column_types(lines, skip={*ANSWER_COLUMNS, *originals})
    fields = [(name, kind or pa.string()) for name, kind in types.items()]
    fields += [(name, kept.schema.field(old).type) for name, old in originals.items()]  # type: ignore[union-attr]
    schema = pa.schema([*fields, *answers])
    sources = parquet_batches(original) if original else iter(())
    held = None if kept is None else pa.Table.from_batches([], kept.schema)

    with replacing(output) as file, pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for rows in _groups(lines):
            columns = {name: _column([row.get(name) for row in rows], kind) for name, kind in types.items()}
            columns |= {each.name: _column([row.get(each.name) for row in rows], each.type) for each in answers}
            if held is not None:
                while len(held) < len(rows):
                    held = pa.concat_tables([held, pa.Table.from_batches([next(sources)])])
                columns |= {name: held[old][: len(rows)] for name, old in originals.items()}
                held = held[len(rows) :]
            writer.write_table(pa.table(columns, schema))


def _groups(lines: Path) -> Iterator[list[dict[str, Any]]]:
    rows, size = [], 0
    with lines.open("rb") as file:
        for line in file:
            rows.append(json.loads(line))
            size += len(line)
            if len(rows) == _GROUP_ROWS or size > _GROUP_BYTES:
                yield rows
                rows, size = [], 0
    if rows:
        yield rows


def _column_types(lines: Path, skip: set[str]) -> dict[str, Any]:
    """The Arrow type of each column. None is text: for a column whose values no one type holds without loss."""
    import pyarrow as pa

    types: dict[str, Any] = {} if "id" in skip else {"id": pa.null()}
    for rows in _groups(lines):
        for name in dict.fromkeys(name for row in rows for name in row if name not in skip):
            known, types[name] = types.get(name, pa.null()), None
            if len(types) > MAX_COLUMNS:
                raise ConfigError(f"the rows have over {MAX_COLUMNS} columns in all; their answers are in {lines}")
            if known is not None:
                with contextlib.suppress(pa.ArrowException, *_MISFITS):
                    both = [pa.schema([("", kind)]) for kind in (known, pa.array([row.get(name) for row in rows]).type)]
                    types[name] = pa.unify_schemas(both, promote_options="permissive").field(0).type
    for rows in _groups(lines):  # A widened type may not hold the earlier values.
        for name, kind in types.items():
            if kind is not None and not _holds(kind, [row.get(name) for row in rows]):
                types[name] = None
    return types


def _holds(kind: Any, values: list[Any]) -> bool:
    """Parquet cannot write an empty struct, nor read deep nesting back, and Arrow makes 1.0 of true among floats."""
    import pyarrow as pa
    import pyarrow.parquet

    try:
        column, trial = pa.array(values, kind), pa.BufferOutputStream()
        pyarrow.parquet.write_table(pa.table({"": column[:0]}), trial)
        pyarrow.parquet.read_schema(pa.BufferReader(trial.getvalue()))
    except (pa.ArrowException, *_MISFITS):
        return False
    return "double" not in str(kind) or _booleans(column.to_pylist()) == _booleans(values)


def _booleans(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_booleans, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bool)


def _column(values: list[Any], kind: Any) -> Any:
    import pyarrow as pa

    if kind is None or kind == pa.string():
        return pa.array(list(map(_text, values)), pa.string())
    return pa.array(values, kind)


def _text(value: Any) -> bytes | None:
    if value is None:
        return None
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).encode(
        errors="backslashreplace"
    )
