"""The time that a step would take if the chips ran at their published peaks. No step can be much faster."""

import math
from dataclasses import dataclass

from jetstream_pt.models import ModelConfig
from jetstream_pt.planning.slices import Chip


@dataclass(frozen=True, kw_only=True)
class Roofline:
    """One replica. Bytes are those of one device."""

    model: ModelConfig
    chip: Chip
    devices: int
    weight_bytes: int
    cache_bytes_per_token: float
    int8_activations: bool = False

    def step_seconds(self, sequences: int, context: float, prompt_tokens: float = 0, prompt_length: int = 0) -> float:
        """A step in which `sequences` decode at a mean `context`, beside `prompt_tokens` of prompts of that length.

        The matmuls are bound by memory or by arithmetic, and so is attention. They and the all-reduces take turns.
        """
        model, tokens = self.model, sequences + prompt_tokens
        bandwidth = self.chip.bytes_per_second / self.chip.devices
        share = self.devices / self.chip.devices  # The replica's size in chips.

        dense, experts, table, stored = self._parameters()
        active = model.active_experts / model.experts if model.experts else 0.0
        woken = 1 - (1 - active) ** tokens  # The share of experts that any token chooses, if choices are even.
        read = self.weight_bytes * (dense + woken * experts + table) / stored
        operations = 2 * (tokens * (dense + active * experts) + sequences * table)
        rate = self.chip.int8_ops if self.int8_activations else self.chip.bf16_flops
        matmuls = max(read / bandwidth, operations / (rate * share))

        decode_keys = sequences * self._visible(context)
        pairs = decode_keys + prompt_tokens * self._visible(prompt_length / 2)
        attention = max(
            decode_keys * self.cache_bytes_per_token / bandwidth,
            4 * pairs * model.layers * model.heads * model.head_dim / (self.chip.bf16_flops * share),
        )

        # Two all-reduces a layer. On a ring each chip sends the bfloat16 activations nearly twice, in both directions.
        sent = 2 * model.layers * (2 * tokens * model.width) * 2 * max(0.0, 1 - 1 / share)
        return matmuls + attention + sent / (2 * self.chip.link_bytes_per_second)

    def output_tokens_per_second(self, sequences: int, prompt_length: int, length: int) -> float:
        """Under a full load of requests of one shape, whose prompts share the steps with the answers."""
        prompt_tokens = sequences * prompt_length / (length - prompt_length)
        return sequences / self.step_seconds(sequences, (prompt_length + length) / 2, prompt_tokens, prompt_length)

    def _visible(self, context: float) -> float:
        """Keys that a token attends to, as a mean over the layers."""
        return sum(min(context, kind.window or context) for kind in self.model.layer_kinds) / self.model.layers

    def _parameters(self) -> tuple[int, int, int, int]:
        """In the layers outside the experts, in the experts, in the head, and in all."""
        sizes = [(role, layer, math.prod(shape)) for (role, layer), shape in self.model.weights().items()]
        experts = sum(size for role, _, size in sizes if role.startswith("expert"))
        dense = sum(size for _, layer, size in sizes if layer is not None) - experts
        return dense, experts, self.model.vocab_size * self.model.width, sum(size for _, _, size in sizes)
