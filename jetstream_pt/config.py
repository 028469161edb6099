"""Declares the engine's settings. Each field is a command-line flag and a keyword of `LLM`."""

import dataclasses
import importlib
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jetstream_pt.errors import ConfigError, InvalidRequestError
from jetstream_pt.params import MAX_ADAPTER_NAME_CHARS
from jetstream_pt.validation import bounded, check, plain, refuse_unknown

QuantizeType = Literal["int8_per_channel", "int4_per_channel", "int8_blockwise", "int4_blockwise"]


def setting(
    default: Any, help: str, *, low: float | None = None, high: float | None = None, secret: bool = False
) -> Any:
    """Declares a field of a `Settings` class, with its flag's help text and inclusive bounds."""
    metadata = {"help": help, "low": low, "high": high}
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds frozen fields, which are checked against their annotations and bounds."""

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(type(self))
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is field.default:
                continue
            if isinstance(field.default, tuple):  # A repeatable flag takes one value or a list.
                value = tuple(map(plain, value if isinstance(value, list | tuple) else [value]))
            validator = bounded(hints[field.name], field.metadata["low"], field.metadata["high"])
            try:
                object.__setattr__(self, field.name, check(field.name, value, validator))
            except InvalidRequestError as error:
                raise ConfigError(f"--{error}") from None

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> typing.Self:
        """Calls the constructor, but gives a misspelt name a suggestion."""
        try:
            refuse_unknown(flags, [field.name for field in dataclasses.fields(cls)], "setting")
        except InvalidRequestError as error:
            raise ConfigError(str(error)) from None
        return cls(**flags)


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Settings):
    """What to load and how to run it. A size left as None is derived from the model and free memory."""

    model_id: str = setting("", "Hugging Face model id, or a folder in that layout.")
    model_name: str = setting("", "Built-in architecture, instead of --model_id: llama-2, llama-3, gemma or mixtral.")
    size: str = setting("tiny", "Size of the built-in architecture, such as 7b.")
    checkpoint_path: str = setting("", "Weights for --model_name. Unset gives random weights.")
    tokenizer_path: str = setting("", "SentencePiece model, tiktoken file or tokenizer.json. Default: the model's own.")
    tool_call_format: str = setting(
        "", "How the model writes tool calls, such as hermes or qwen3-coder. Default: found from its chat template."
    )
    working_dir: str = setting("checkpoints", "Weights found in <dir>/<model id>/hf_original are used, not downloaded.")
    hf_token: str = setting("", "Hub token. Default: HF_TOKEN, then the stored login.", secret=True)
    internal_use_random_weights: bool = setting(False, "Use seeded random weights instead of loading any.")

    bf16_enable: bool = setting(True, "Hold weights and the KV cache in bfloat16; false is float32 throughout.")
    quantize_weights: bool = setting(False, "Quantize the weights while loading.")
    quantize_type: QuantizeType = setting("int8_per_channel", "Format of quantized weights.")
    quantize_block_size: int = setting(128, "Inputs that share a scale in the blockwise types.", low=32, high=1024)
    quantize_activation: bool = setting(
        False,
        "Multiply quantized weights by int8 activations. With AVX2, attention over a bf16 cache then multiplies int16.",
    )
    quantize_kv_cache: bool = setting(False, "Hold the KV cache in int8.")
    quantize_exclude_layers: tuple[str, ...] = setting((), "Module to keep in floating point. Repeatable.")
    quantize_int8_layers: tuple[str, ...] = setting((), "Module to hold as int8_per_channel instead. Repeatable.")
    quantize_blockwise_layers: tuple[str, ...] = setting((), "Module to hold as int8 in blocks of 32. Repeatable.")

    enable_images: bool = setting(True, "Load the vision tower of a model that has one; false serves its text alone.")
    max_image_tokens: int = setting(
        2048, "Most tokens of one image, for towers that take any size. Larger images are shrunk.", low=4, high=16384
    )
    max_images: int = setting(64, "Most images in one request, those of earlier turns included.", low=1, high=4096)
    max_image_bytes: int = setting(64 << 20, "Most bytes in the image files of one request.", low=1, high=1 << 30)
    max_image_pixels: int = setting(51_000_000, "Most pixels of an image, as it is sent.", low=1, high=89_000_000)
    allowed_image_hosts: tuple[str, ...] = setting(
        (), "Host that images may be fetched from: a.example, *.a.example or a.example:8080. Repeatable."
    )
    allowed_image_folder: str = setting("", "Folder under which a request may name an image by its path.")
    image_fetch_timeout: float = setting(10.0, "Seconds in which a request's images must be fetched.", low=0.1)

    lora_modules: tuple[str, ...] = setting((), "name=path of a PEFT adapter: a folder, URL or hub id. Repeatable.")
    max_loras: int | None = setting(
        None, "Adapters on the devices at once. Default: those given, up to 8; with --enable_admin 8.", low=0, high=256
    )
    max_lora_rank: int | None = setting(
        None,
        "Largest rank of an adapter. Default: the largest given; with --enable_admin at least 16.",
        low=1,
        high=512,
    )
    enable_admin: bool = setting(
        False, "Let clients pause the server and load weights and adapters, from any path that it can read."
    )

    sharding_config: str = setting("", "Sharding YAML. Default: the family's file in default_shardings.")
    data_parallel_size: int = setting(1, "Replicas of the model; the devices are divided among them.", low=1)
    sequence_parallel: bool = setting(False, "Split the tokens between matmuls, and overlap collectives with them.")
    shard_on_batch: bool = setting(False, "One replica on every device.")

    coordinator_address: str = setting("", "host:port of host 0, for a model across hosts. A TPU pod needs none.")
    num_hosts: int = setting(0, "Hosts that share the model; 0 detects them.", low=0, high=4096)
    host_index: int | None = setting(None, "This host's place among them, from 0.", low=0)
    is_disaggregated: bool = setting(False, "Prefill and decode on separate devices of this process.")
    prefill_devices: int | None = setting(None, "Devices that prefill, with --is_disaggregated. Default: half.", low=1)
    prefill_replicas: int = setting(1, "Engines among which those devices are divided.", low=1)
    prefill_workers: tuple[str, ...] = setting((), "host:port of a `jpt worker` to prefill on. Repeatable.")
    decode_workers: tuple[str, ...] = setting((), "host:port of a `jpt worker` to decode on, not here. Repeatable.")

    batch_size: int | None = setting(None, "Slots: sequences that run at once, per replica.", low=1, high=4096)
    max_cache_length: int | None = setting(
        None, "Longest prompt plus answer, in tokens. Default: the model's, up to 1,048,576.", low=2, high=1 << 24
    )
    context_length: int | None = setting(None, "Longest prompt, in tokens. Default: whatever the cache holds.", low=1)
    max_num_batched_tokens: int | None = setting(None, "Most tokens in one step.", high=1 << 16)
    token_buckets: str = setting("", "Step sizes to compile: a ladder min:step:max, or a list such as 8,48,200.")
    paged_attention_page_size: int | None = setting(None, "Tokens in a page of the KV cache.", low=1, high=4096)
    paged_attention_total_num_pages: int | None = setting(None, "Pages in the KV cache; 0 derives it.", low=0)
    enable_prefix_caching: bool = setting(True, "Reuse the pages of prompts that begin alike.")
    max_queued_requests: int = setting(16384, "Sequences that may be open before new requests are refused.", low=1)

    sampling_algorithm: str | None = setting(
        None, "Default sampler: greedy, weighted, topk, nucleus or any registered."
    )
    temperature: float | None = setting(None, "Default temperature; 0 is greedy.", low=0)
    topk: int | None = setting(None, "Default number of candidates kept by top-k.", low=0)
    nucleus_topp: float | None = setting(None, "Default probability mass kept by nucleus or top-p.", low=0)
    seed: int | None = setting(None, "Makes the seeds given to unseeded requests repeat from run to run.", low=0)
    sampler_plugin: tuple[str, ...] = setting((), "Module or .py file that registers samplers. Repeatable.")

    prompt_lookup: bool = setting(False, "Speculate that an answer repeats text that came before it.")
    draft_model_id: str = setting("", "Speculate with this small model, which must have the same vocabulary.")
    max_draft_tokens: int = setting(15, "Most tokens guessed for one sequence in one step.", low=1, high=63)

    kernels: Literal["auto", "reference"] = setting("auto", "Tuned kernels for the device, or plain jax.numpy.")
    tpu_attention: Literal["auto", "paged", "jax", "reference"] = setting(
        "auto", "Attention on a TPU: our kernel, JAX's, or plain jax.numpy. auto takes ours if it passes its check."
    )
    cpu_threads: int | None = setting(None, "Threads of the CPU kernels. Default: the usable cores.", low=1, high=1024)
    step_timeout: float = setting(300.0, "Seconds after which a step counts as hung and the engine fails.", low=0.1)
    internal_jax_compilation_cache_dir: str = setting("~/jax_cache", "Persistent compile cache; empty turns it off.")
    internal_jax_persistent_cache_min_entry_size_bytes: int = setting(0, "Smallest program kept in that cache.")
    internal_jax_persistent_cache_min_compile_time_secs: float = setting(0.0, "Quickest compile kept in it.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model_id and not self.model_name:
            raise ConfigError("no model given: set --model_id to a hub id or folder, or --model_name and --size")
        if self.quantize_block_size % 32:
            raise ConfigError(f"--quantize_block_size must be a multiple of 32, not {self.quantize_block_size}")
        for name, needs, has in (
            ("quantize_activation", "--quantize_weights", self.quantize_weights),
            ("quantize_type", "--quantize_weights", self.quantize_weights),
            ("quantize_int8_layers", "--quantize_weights", self.quantize_weights),
            ("quantize_blockwise_layers", "--quantize_weights", self.quantize_weights),
            ("quantize_block_size", "a blockwise --quantize_type", self.quantize_type.endswith("blockwise")),
            ("max_draft_tokens", "--prompt_lookup or --draft_model_id", self.prompt_lookup or self.draft_model_id),
        ):
            if not has and getattr(self, name) != getattr(EngineConfig, name):
                raise ConfigError(f"--{name} needs {needs}")
        if len(self.adapters) < len(self.lora_modules):
            raise ConfigError("two adapters in --lora_modules have the same name")
        if self.lora_modules and self.max_loras == 0:
            raise ConfigError("--max_loras=0 leaves no room for --lora_modules")
        if self.max_lora_rank and not (self.lora_modules or self.max_loras or self.enable_admin):
            raise ConfigError("--max_lora_rank needs --lora_modules, --max_loras or --enable_admin")
        if bool(self.coordinator_address) != (self.host_index is not None):
            raise ConfigError("--coordinator_address and --host_index go together, with --num_hosts")
        if self.host_index is not None and self.host_index >= self.num_hosts:
            raise ConfigError(f"--host_index={self.host_index} must be below --num_hosts, which is {self.num_hosts}")
        if not self.is_disaggregated and (self.prefill_devices or self.prefill_replicas > 1):
            raise ConfigError("--prefill_devices and --prefill_replicas need --is_disaggregated")
        local = self.is_disaggregated or self.shard_on_batch or self.data_parallel_size > 1 or self.num_hosts
        if self.decode_workers and local:
            raise ConfigError("with --decode_workers this process runs no engine, so it has no replicas or hosts")
        if len(set(self.workers)) < len(self.workers):
            raise ConfigError("a worker is named twice in --prefill_workers and --decode_workers")
        if self.prompt_lookup and self.draft_model_id:
            raise ConfigError("--prompt_lookup and --draft_model_id are two ways to speculate: choose one")
        if self.shard_on_batch and self.data_parallel_size > 1:
            raise ConfigError("--shard_on_batch puts a replica on every device: drop it or --data_parallel_size")

    @property
    def workers(self) -> tuple[str, ...]:
        return self.prefill_workers + self.decode_workers

    @property
    def adapters(self) -> dict[str, str]:
        """The paths of --lora_modules, by name."""
        pairs = [entry.partition("=")[::2] for entry in self.lora_modules]
        for entry, (name, path) in zip(self.lora_modules, pairs, strict=True):
            if not path:
                raise ConfigError(f"--lora_modules must be name=path, not {entry!r}")
            check_adapter_name(name)
        return dict(pairs)

    def refuse_adapters(self, user: str) -> None:
        """Is called by what has no way to choose an adapter, and would answer with the base."""
        if self.lora_modules or self.enable_admin:
            flag = "--lora_modules" if self.lora_modules else "--enable_admin"
            raise ConfigError(f"{user} cannot choose an adapter: drop {flag}, and give the adapter as --model_id")


def check_adapter_name(name: str) -> None:
    if not (0 < len(name) <= MAX_ADAPTER_NAME_CHARS and name.isprintable()):
        limit = MAX_ADAPTER_NAME_CHARS
        raise ConfigError(f"an adapter's name must have 1 to {limit} printable characters, not {name[:limit]!r}")


def __getattr__(name: str) -> Any:
    """Gives jetstream-pytorch's two names. Asking for either defines absl flags, which other programs must not get."""
    if name in ("FLAGS", "create_engine_from_config_flags"):
        return getattr(importlib.import_module("jetstream_pt.compat.absl_flags"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
