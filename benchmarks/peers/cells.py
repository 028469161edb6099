"""The prefill and decode cells."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from .ctranslate import CTranslate2, settings_to_try
from .files import Files
from .llama import LlamaCpp
from .ours import Ours
from .race import Entrant, Reading, Worker, race
from .settings import CELLS, LLAMA_FORMATS, Cell, CompareConfig, PeersConfig

logger = logging.getLogger("jetstream_pt.benchmarks")

_PAGE = 16
_HEADROOM = 128  # Our first streams decode while the others are still being admitted.


def race_cells(
    files: Files, setup: PeersConfig, config: CompareConfig, threads: int, names: Sequence[str], groups: Sequence[str]
) -> dict[str, Any]:
    cells, engines = {name: CELLS[name] for name in names}, config.names("engines")
    section: dict[str, Any] = {"model": files.model_id, "cells": {}, "memory": {}}
    for group in groups:
        # One group at a time: its engines' readings lie close together, and the others take no memory meanwhile.
        with ExitStack() as stack:
            workers: dict[str, dict[str, Worker]] = {}
            if "ours" in engines:
                flags = [*_sizes(files, threads, list(cells.values())), *setup.our_flags(group)]
                ours = stack.enter_context(Worker(Ours, flags))
                workers[f"ours {group}"] = {" ".join(setup.our_flags(group)): ours}
            if "llama.cpp" in engines:
                kind = LLAMA_FORMATS[group]
                files.gguf(kind)
                workers[f"llama.cpp {kind}"] = {
                    f"flash attention {label}": stack.enter_context(Worker(LlamaCpp, files, kind, threads, flash))
                    for label, flash in (("on", True), ("off", False))
                }
            if "ctranslate2" in engines and group == "8-bit":
                files.ctranslate2()
                workers["CTranslate2 int8"] = {
                    label: stack.enter_context(Worker(CTranslate2, files, threads, environment=environment))
                    for label, environment in settings_to_try().items()
                }

            for name, cell in cells.items():
                logger.info("%s, %s", cell.title, group)
                entrants = [
                    Entrant(who, group, who.startswith("ours"), {k: partial(_read, w, cell) for k, w in each.items()})
                    for who, each in workers.items()
                ]
                entry = section["cells"].setdefault(name, {**cell._asdict(), "results": []})
                entry["results"] += race(entrants, config.rounds)
            if "ours" in engines:
                section["memory"][group] = ours.call("memory")
    return section


def _sizes(files: Files, threads: int, cells: Sequence[Cell]) -> list[str]:
    length = max(cell.length for cell in cells) + _HEADROOM
    pages = max(cell.streams * -(-(cell.length + _HEADROOM) // _PAGE) for cell in cells)
    return [
        f"--model_id={files.checkpoint()}",
        f"--cpu_threads={threads}",
        f"--max_cache_length={length}",
        f"--paged_attention_page_size={_PAGE}",
        f"--paged_attention_total_num_pages={pages}",
    ]


def _read(worker: Worker, cell: Cell, _round: int) -> Reading:
    if cell.steps:
        return {"tokens_per_second": cell.streams / worker.call("decode", cell.streams, cell.length, cell.steps)}
    return {"tokens_per_second": cell.streams * cell.length / worker.call("prefill", cell.streams, cell.length)}
