"""Keeps output rows on disk with a record of how many are safe, so that a job killed at any moment can go on."""

import contextlib
import fcntl
import itertools
import json
import os
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from jetstream_pt.errors import ConfigError
from jetstream_pt.offline.rows import Room
from jetstream_pt.offline.summary import with_error
from jetstream_pt.validation import json_object

VERSION = 2
MAX_RECORD_BYTES = 1 << 22

_COMMIT_SECONDS = 1.0
AFRESH = "choose another --output, or start afresh with --overwrite"
_START = {"rows": 0, "errors": 0, "bytes": 0, "crc32": 0, "finished": False}
_SINCE_2 = {"cut_short": 0, "causes": {}, "room": []}


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file in an error such as a full disk's."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise ConfigError(f"cannot write {path}: {reason}; mend that, and run the job again to resume") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once it is whole and synced, and otherwise leaves nothing behind."""
    draft = path.with_name(f"{path.name}.tmp")
    try:
        with writing(path):
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Journal(contextlib.AbstractContextManager["Journal"]):
    """Rows are appended in the input's order. The record is replaced only once the bytes that it counts are synced.

    So the file is always at least as long as the record says, and resuming cuts off whatever lies beyond.
    """

    def __init__(self, output: Path, path: Path, job: Mapping[str, Any], overwrite: bool) -> None:
        """Rows go to `path`, which is `output` or is made into it. `job` is all that the answers depend on."""
        self.path = path
        self._output = output
        self._record = output.with_name(f"{output.name}.resume.json")
        self._job = json.loads(json.dumps(job))
        self._state: dict[str, Any] = _START | _SINCE_2
        self.version = VERSION  # Of the record that it resumed from.
        self._committed_at = 0.0
        self._created = not path.exists()
        self._whole = False  # Whether the record on disk says so.
        try:
            self._file = path.open("a+b")
        except OSError as error:
            raise ConfigError(f"cannot write {output}: {error.strerror}") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise ConfigError(f"another job is writing {output}") from None
        try:
            if not overwrite:
                self._load()
        except BaseException:
            self._close()
            raise
        self._appending = False

    @property
    def rows(self) -> int:
        return self._state["rows"]

    @property
    def errors(self) -> int:
        return self._state["errors"]

    @property
    def finished(self) -> bool:
        return self._state["finished"]

    @property
    def cut_short(self) -> int:
        return self._state["cut_short"]

    @property
    def causes(self) -> dict[str, list[Any]]:
        """For each cause of errors, their number and the first of them."""
        return self._state["causes"]

    @property
    def room(self) -> list[int]:
        """What the job's first engine allowed one request. It is empty until a row is answered."""
        return self._state["room"]

    @room.setter
    def room(self, room: list[int]) -> None:
        self._state = self._state | {"room": room}

    def lines(self) -> Iterator[bytes]:
        """Yields the rows that were safe when the job resumed."""
        self._file.seek(0)
        return itertools.islice(self._file, self.rows)

    def append(self, line: bytes, error: str | None, *, cut_short: bool) -> None:
        with writing(self.path):
            self._begin()
            self._file.write(line)
        old = self._state
        # One assignment, so that Ctrl-C cannot leave the counts at odds with each other.
        self._state = old | {
            "rows": old["rows"] + 1,
            "errors": old["errors"] + (error is not None),
            "causes": old["causes"] if error is None else with_error(old["causes"], error),
            "cut_short": old["cut_short"] + cut_short,
            "bytes": old["bytes"] + len(line),
            "crc32": zlib.crc32(line, old["crc32"]),
        }
        if time.monotonic() - self._committed_at > _COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        with writing(self.path):
            self._begin()
            self._file.flush()
            os.fsync(self._file.fileno())
            self._write_record()
        self._committed_at = time.monotonic()

    def finish(self) -> None:
        """Records that the output is whole."""
        self._state["finished"] = True
        self.commit()
        self._whole = True

    def __exit__(self, *_: object) -> None:
        try:
            if self._appending:
                self.commit()
        finally:
            self._close()

    def _begin(self) -> None:
        """Nothing is cut before there is something to write, so a job that cannot start destroys nothing."""
        if not self._appending:
            self._write_record()
            self._file.truncate(self._state["bytes"])
            self._appending, self._created = True, False

    def _close(self) -> None:
        if self._created or (self._whole and self.path != self._output):
            self.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # What is still buffered is in no record, and `commit` has said why.
            self._file.close()

    def _write_record(self) -> None:
        with replacing(self._record) as file:
            file.write(json.dumps({"version": VERSION, "job": self._job, **self._state}, indent=1).encode())

    def _load(self) -> None:
        has_output = self._output.exists() and self._output.stat().st_size > 0
        if not has_output and not self.path.stat().st_size:
            return  # Nothing to lose, whatever a record left behind may say.
        if not self._record.exists():
            raise ConfigError(f"{self._output if has_output else self.path} exists, with no resume record: {AFRESH}")
        record = self._read_record()
        for name in {**record["job"], **self._job}:
            if (old := record["job"].get(name)) != (new := self._job.get(name)):
                was, now = ("the default" if value is None else repr(value) for value in (old, new))
                change = f"{name} was {was} and is now {now}" if name.startswith("--") else f"{name} has changed"
                raise ConfigError(f"cannot resume {self._output}: {change}; {AFRESH}")
        state = {name: record[name] for name in _START | _SINCE_2}
        if not (state["finished"] and has_output and self.path != self._output):
            if self._checksum(state["bytes"]) != state["crc32"]:
                raise ConfigError(f"cannot resume: {self.path} has been edited or cut short; {AFRESH}")
            state["finished"] &= has_output
        self._state, self._whole = state, state["finished"]
        self.version = record["version"]

    def _read_record(self) -> dict[str, Any]:
        record = {}
        with self._record.open("rb") as file, contextlib.suppress(ConfigError):
            record = json_object(file.read(MAX_RECORD_BYTES), self._record.name)
        if (version := record.get("version", VERSION)) not in (1, VERSION):
            raise ConfigError(f"{self._record} has version {version!r}, and this release reads 1 and 2: {AFRESH}")
        if version == 1:
            record |= _SINCE_2
        shape = {**_START, **_SINCE_2, "version": VERSION, "job": {}}
        if any(type(record.get(name)) is not type(shape[name]) for name in shape) or not _well_formed(record):
            raise ConfigError(f"{self._record} is damaged: {AFRESH}")
        return record

    def _checksum(self, size: int) -> int | None:
        self._file.seek(0)
        checksum = 0
        while size > 0 and (data := self._file.read(min(size, 1 << 20))):
            checksum, size = zlib.crc32(data, checksum), size - len(data)
        return None if size else checksum


def _well_formed(record: Mapping[str, Any]) -> bool:
    pairs = all(isinstance(each, list) and list(map(type, each)) == [int, str] for each in record["causes"].values())
    return pairs and list(map(type, record["room"])) in ([], [int] * len(Room._fields))
