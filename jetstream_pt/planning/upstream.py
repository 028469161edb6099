"""What jetstream-pytorch measured on a v5e-8, from its benchmarks/summary.md: the yardstick for our estimates."""

from dataclasses import dataclass

from jetstream_pt import weights
from jetstream_pt.config import EngineConfig
from jetstream_pt.planning.fit import Fit, fit
from jetstream_pt.planning.slices import find_slice


@dataclass(frozen=True)
class Row:
    model_name: str
    size: str
    int8: bool  # Weights and cache.
    length: int
    batch: int  # Over the whole slice.
    tokens_per_second: int
    replicas: int = 1

    def __str__(self) -> str:
        return f"{self.model_name}-{self.size}-{'int8' if self.int8 else 'bf16'}-{self.length}"

    def fit(self) -> Fit:
        """Our engine with the same settings."""
        config = EngineConfig(
            model_name=self.model_name,
            size=self.size,
            quantize_weights=self.int8,
            quantize_kv_cache=self.int8,
            max_cache_length=self.length,
            batch_size=self.batch // self.replicas,
            data_parallel_size=self.replicas,
        )
        return fit(config, weights.open_model(config, config_only=True), find_slice("v5e-8"), self.length)


ROWS = (
    Row("llama-3", "8b", False, 2048, 128, 8249),
    Row("llama-3", "8b", True, 2048, 256, 10873),
    Row("llama-2", "7b", False, 2048, 96, 3663),
    Row("llama-2", "7b", True, 2048, 96, 4783),
    Row("llama-2", "13b", False, 2048, 48, 2056),
    Row("llama-2", "13b", True, 2048, 96, 3458),
    Row("llama-2", "13b", False, 1280, 80, 2911),
    Row("llama-2", "13b", True, 1280, 96, 3938),
    Row("gemma", "7b", False, 2048, 96, 3236),
    Row("gemma", "7b", True, 2048, 128, 4695),
    Row("gemma", "2b", False, 2048, 512, 8700, replicas=8),
    Row("gemma", "2b", True, 2048, 1024, 8746, replicas=8),
)
