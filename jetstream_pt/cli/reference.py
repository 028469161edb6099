"""Writes the flag reference from the code: `python -m jetstream_pt.cli.reference docs/flags.md`."""

import importlib
import sys
from pathlib import Path

from jetstream_pt.cli import upstream
from jetstream_pt.cli.flags import Common, flags_of
from jetstream_pt.cli.main import COMMANDS
from jetstream_pt.config import Settings

_INTRODUCTION = """\
# Flags

<!-- Generated from the code by `make docs`. -->

A flag is written `--name=value` or `--name value`, with one dash or two, and with underscores or hyphens. A boolean is
`--name`, `--noname`, or takes `true`, `t`, `1`, `false`, `f` or `0`. The last value wins, unless the flag is
repeatable. An unknown flag is an error. The engine's flags are also the keywords of `LLM`.
"""


def render() -> str:
    users: dict[type[Settings], list[str]] = {}
    for command in COMMANDS:
        for value in vars(importlib.import_module(f"jetstream_pt.cli.{command}")).values():
            if isinstance(value, type) and issubclass(value, Settings) and value is not Settings:
                users.setdefault(value, []).append(command)

    lines = [_INTRODUCTION, *_table("Command", "Job")]
    lines += [_row(f"`jpt {command}`", summary) for command, summary in COMMANDS.items()]
    for settings, commands in [(Common, ["COMMAND"]), *users.items()]:
        about, users_text = " ".join((settings.__doc__ or "").split()), ", ".join(f"`jpt {c}`" for c in commands)
        lines += ["", f"## {settings.__name__.removesuffix('Config')}", "", f"{about} For {users_text}.", ""]
        lines += _table("Flag", "Type", "Default", "Meaning")
        for flag in flags_of(settings):
            lines.append(_row(f"`--{flag.name}`", flag.kind, flag.default_text and f"`{flag.default_text}`", flag.help))

    lines += ["", "## Other flags of jetstream-pytorch", ""]
    lines += ["Every command that loads a model knows these. An ignored flag logs a notice.", ""]
    lines += _table("Flag", "Fate", "Note")
    lines += [_row(f"`--{name}`", flag.fate, flag.note) for name, flag in upstream.FLAGS.items()]
    return "\n".join(lines) + "\n"


def _table(*titles: str) -> list[str]:
    return [_row(*titles), "|" + "---|" * len(titles)]


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|").replace("<", "&lt;") for cell in cells) + " |"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(render(), encoding="utf-8")
