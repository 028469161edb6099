"""Size, perplexity and KL divergence from float32 of each quantization, beside llama.cpp's, on the same tokens."""

import json
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from peers.files import Files, read_prose
from peers.llama import LlamaCpp
from peers.quality import Reference, our_model
from peers.settings import PeersConfig
from peers.tables import table

from jetstream_pt.cli.flags import parse
from jetstream_pt.cli.main import run_script
from jetstream_pt.config import EngineConfig, Settings, setting
from jetstream_pt.errors import ConfigError
from jetstream_pt.text import load_tokenizer

FORMAT_VERSION = 1
OUR_SETTINGS = (
    "--bf16_enable",
    "--quantize_weights",
    "--quantize_weights --quantize_activation",
    "--quantize_weights --quantize_kv_cache",
    "--quantize_weights --quantize_type=int8_blockwise --quantize_block_size=32",
    "--quantize_weights --quantize_type=int4_blockwise --quantize_block_size=32",
    "--quantize_weights --quantize_type=int4_blockwise",
    "--quantize_weights --quantize_type=int4_per_channel",
)


@dataclass(frozen=True, kw_only=True)
class QualityConfig(Settings):
    """The text and the rows."""

    text: str = setting("", "UTF-8 text file. Default: Alice's Adventures in Wonderland, from the peers' folder.")
    windows: int = setting(8, "Passages, evenly spaced through the text.", low=1, high=64)
    window_length: int = setting(448, "Tokens scored in each.", low=16, high=1536)
    # With almost no context the smallest error swings a model, and those few tokens would dominate.
    context: int = setting(64, "Tokens read before those, and not scored.", low=1, high=512)
    row: tuple[str, ...] = setting(
        (), "Our flags for one row. Repeatable. Default: every type, and the raced settings."
    )
    llama_formats: str = setting("Q8_0,Q4_0", "llama.cpp's rows; may be empty.")


def main(argv: list[str]) -> int:
    setup, config = parse(argv, PeersConfig, QualityConfig)
    threads, files, output = setup.claim_cores(), Files(Path(setup.peers), setup.model_id), Path(setup.output)
    output.mkdir(parents=True, exist_ok=True)
    text = Path(config.text or files.peers / "alice.txt")
    windows = _windows(load_tokenizer(files.checkpoint()).encode(read_prose(text), add_bos=False), config)

    common = [f"--model_id={files.checkpoint()}", f"--cpu_threads={threads}"]
    settings = config.row or (*OUR_SETTINGS, setup.flags_8bit, setup.flags_4bit)
    engines = {flags: parse([*common, *shlex.split(flags)], EngineConfig)[0] for flags in settings}
    reference, rows = Reference(windows, config.context), []
    length = len(windows[0]) - 1

    def add(name: str, size: int, logits_of: Callable[[Sequence[int]], np.ndarray]) -> None:
        rows.append({"name": name, "bytes": size, **reference.compare(logits_of)})
        print(rows[-1], file=sys.stderr)

    add("float32", *our_model(*parse([*common, "--nobf16_enable"], EngineConfig), length))
    for flags, engine in engines.items():
        add(f"`{flags}`", *our_model(engine, length))
    for kind in config.llama_formats.replace(",", " ").split():
        # Its flash attention sums in half precision, so the plain one shows the format at its best.
        add(f"llama.cpp {kind}", files.gguf(kind).stat().st_size, LlamaCpp(files, kind, threads, False).logits)

    about = {"model": setup.model_id, "text": text.name, "tokens": config.windows * config.window_length}
    (output / "quality.json").write_text(
        json.dumps({"format_version": FORMAT_VERSION, **about, "rows": rows}, indent=1)
    )
    titles = ["Setting", "MB", "Perplexity", "Against float32", "KL divergence", "Same top token"]
    report = "{model}, {tokens} tokens of {text}.\n\n".format(**about) + table(titles, _cells(rows)) + "\n"
    (output / "quality.md").write_text(report, encoding="utf-8")
    print(report)
    return 0


def _windows(ids: list[int], config: QualityConfig) -> list[list[int]]:
    size, stride = config.context + config.window_length, len(ids) // config.windows
    if stride < size:
        raise ConfigError(f"the text has {len(ids)} tokens, and {config.windows} windows need {config.windows * size}")
    return [ids[start : start + size] for start in range(0, stride * config.windows, stride)]


def _cells(rows: list[dict]) -> Iterable[list[str]]:
    for row in rows:
        yield [
            row["name"],
            f"{row['bytes'] / 1e6:.0f}",
            f"{row['perplexity']:.3f}",
            f"{row['perplexity'] / rows[0]['perplexity'] - 1:+.2%} ± {row['perplexity_error']:.2%}",
            f"{row['kl']:.5f} ± {row['kl_error']:.5f}",
            f"{row['same_top']:.1%}",
        ]


if __name__ == "__main__":
    sys.exit(run_script(main, __doc__))
