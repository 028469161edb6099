"""jetstream-pytorch's flags that are not ours: each is mapped, or accepted with a notice.

A command that declares one of these names itself keeps it.
"""

import logging
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from jetstream_pt.errors import ConfigError

logger = logging.getLogger(__name__)

_DEFAULT_INPUT_LENGTH = 1024


class OldFlag(NamedTuple):
    type: type
    fate: Literal["mapped", "ignored"]
    note: str


def _ignored(note: str, **types: type) -> dict[str, OldFlag]:
    return {name: OldFlag(kind, "ignored", note) for name, kind in types.items()}


FLAGS: Mapping[str, OldFlag] = {
    "override_batch_size": OldFlag(int, "mapped", "sets --batch_size"),
    "max_input_length": OldFlag(int, "mapped", "sets --context_length"),
    "override_max_cache_length": OldFlag(int, "mapped", "sets --max_cache_length, when above 0"),
    "max_output_length": OldFlag(
        int, "mapped", "sets --max_cache_length, if unset, to this plus --max_input_length (1024 if unset)"
    ),
    "internal_use_tiny_model": OldFlag(bool, "mapped", "replaces the model with --model_name=llama-2 --size=tiny"),
    **_ignored("attention is always ragged and paged", ragged_mha=bool, flash_attention=bool),
    **_ignored("the KV cache is paged and never wraps", ring_buffer=bool, starting_position=int),
    **_ignored(
        "the KV cache is one pool, updated in place",
        generate_cache_stacked=bool,
        new_cache_stacked=bool,
        lazy_cache_update=bool,
    ),
    **_ignored("each request has its own max_tokens", max_decode_length=int),
    **_ignored("every program is always compiled at start-up", enable_model_warmup=bool),
    **_ignored("the tokenizer beside the weights is the default", internal_use_local_tokenizer=bool),
    **_ignored("one event loop serves every stream", threads=int),
    **_ignored("there is one kind of server", config=str),
    **_ignored(
        "only `jpt serve` listens", port=int, prometheus_port=int, enable_jax_profiler=bool, jax_profiler_port=int
    ),
    **_ignored(
        "only `jpt interactive` and `jpt benchmark_offline` write a trace; a server has --enable_jax_profiler",
        profiling_output=str,
        profiling_prefill=bool,
    ),
    **_ignored("only `jpt benchmark_offline` writes that table", benchmark_save_offline_result_to_file=str),
}

_RENAMED = {
    "override_batch_size": "batch_size",
    "max_input_length": "context_length",
    "override_max_cache_length": "max_cache_length",
}


def translate(old: Mapping[str, Any], values: dict[str, Any]) -> None:
    """Applies the upstream flags in `old` to `values`, which holds ours."""
    for name in old:
        if FLAGS[name].fate == "ignored":
            logger.warning("--%s has no effect: %s", name, FLAGS[name].note)

    for name, ours in _RENAMED.items():
        if name not in old or (name == "override_max_cache_length" and old[name] <= 0):
            continue
        _require_positive(name, old[name])
        if values.setdefault(ours, old[name]) != old[name]:
            raise ConfigError(f"--{name}={old[name]} contradicts --{ours}={values[ours]}: they set the same thing")

    if "max_output_length" in old:
        _require_positive("max_output_length", old["max_output_length"])
        if "max_cache_length" in values:
            logger.warning("--max_output_length has no effect: the cache length is given")
        else:
            values["max_cache_length"] = values.get("context_length", _DEFAULT_INPUT_LENGTH) + old["max_output_length"]

    if old.get("internal_use_tiny_model"):
        values.update(model_id="", checkpoint_path="", model_name="llama-2", size="tiny")


def _require_positive(name: str, value: int) -> None:
    if value < 1:
        raise ConfigError(f"--{name} must be at least 1, not {value}")
