"""The peers' folder: llama.cpp's build, and each model in each peer's format, made by the peer's own converter."""

import functools
import json
import logging
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jetstream_pt.errors import ConfigError

logger = logging.getLogger("jetstream_pt.benchmarks")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
RANDOM_MODEL = "random-1b"
# Llama-3.2-1B's layers, under the default model's vocabulary: 1.07 billion weights.
_RANDOM_SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}


@dataclass(frozen=True)
class Files:
    """Paths for one model. Each is made on first use and kept."""

    peers: Path
    model_id: str

    def tool(self, name: str) -> Path:
        return self._built("build/bin") / name

    @property
    def llama_source(self) -> Path:
        return self._built("llama_cpp_python-*/llama_cpp").parent

    def checkpoint(self) -> Path:
        """The Hugging Face folder that every engine starts from."""
        if self.model_id == RANDOM_MODEL:
            return self.cached("checkpoint", _write_random_model)
        return Path(self.model_id) if Path(self.model_id).is_dir() else _download(self.model_id)

    def gguf(self, kind: str) -> Path:
        def make(path: Path) -> None:
            if kind == "bf16":
                converter = self.llama_source / "vendor/llama.cpp/convert_hf_to_gguf.py"
                _run(sys.executable, converter, self.checkpoint(), "--outtype=bf16", f"--outfile={path}")
            else:
                _run(self.tool("llama-quantize"), self.gguf("bf16"), path, kind)

        return self.cached(f"{kind}.gguf", make)

    def ctranslate2(self) -> Path:
        def make(path: Path) -> None:
            converter = "ctranslate2.converters.transformers"
            _run(
                sys.executable,
                "-m",
                converter,
                "--model",
                self.checkpoint(),
                "--output_dir",
                path,
                "--quantization=int8",
            )

        return self.cached("ctranslate2-int8", make)

    def cached(self, name: str, make: Callable[[Path], None]) -> Path:
        """The model's file or folder `name`. An interrupted `make` leaves nothing under that name."""
        path = self.peers / "models" / Path(self.model_id).name / name
        if not path.exists():
            logger.info("making %s", path)
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f"partial-{name}")
            shutil.rmtree(partial, ignore_errors=True)
            make(partial)
            os.replace(partial, path)
        return path

    def _built(self, pattern: str) -> Path:
        found = sorted((self.peers / "llama.cpp").glob(pattern))
        if not found:
            raise ConfigError(f"llama.cpp is not built in {self.peers}: run benchmarks/peers/set-up {self.peers}")
        return found[-1]


def _run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ConfigError(f"{' '.join(map(str, command))} failed: {done.stderr[-400:]}")


@functools.cache
def _download(model_id: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model_id, allow_patterns=["*.json", "model*.safetensors"]))


def _write_random_model(folder: Path) -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    source = _download(DEFAULT_MODEL)
    config = LlamaConfig(**json.loads((source / "config.json").read_text()) | _RANDOM_SHAPE)
    torch.manual_seed(0)
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(source / name, folder / name)


def read_prose(path: Path) -> str:
    """A text file with its paragraphs unwrapped, as a model has mostly seen prose."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read the text {path} (benchmarks/peers/set-up fetches one): {error}") from None
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text.strip()))
