"""Decides how every weight is held, and groups into stacks the layers that are alike in that and in kind."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jetstream_pt.config import EngineConfig
from jetstream_pt.kernels import Matrix, MatrixSpec, Norm, Target
from jetstream_pt.models import ModelConfig
from jetstream_pt.models.decoder import Block, Decoder
from jetstream_pt.weights import precision, sharding
from jetstream_pt.weights.heads import HeadLayout

Layers = Sequence[int | None]
COLUMN_SCALE = "column_scale"
_MLP = ("gate", "up", "down", "expert_gate", "expert_up", "expert_down")


def replicated(target: Target) -> NamedSharding:
    return NamedSharding(target.mesh, PartitionSpec())


def replicate(target: Target, values: np.ndarray) -> jax.Array:
    return jax.make_array_from_callback(values.shape, replicated(target), lambda index: values[index])


class Layout:
    def __init__(self, model: ModelConfig, config: EngineConfig, target: Target) -> None:
        self.model, self.target = model, target
        self.heads = HeadLayout.fit(model, target.mesh.size)
        self.formats = precision.choose_formats(model, config)
        quantization = precision.requested(config)
        self._block = quantization.block if quantization else None
        self._splits = sharding.read_splits(model, config, target.mesh.size)

    def assemble(
        self,
        matrix: Callable[[str, Layers, MatrixSpec], Matrix],
        vectors: Callable[[str, Layers, tuple[int, ...]], Any],
    ) -> Decoder:
        """The model, from functions that make a role's stack of matrices or of float32 vectors."""
        model = self.model

        def weights(layers: Layers) -> dict[str, Any]:
            norms = {role: shape for role, shape in model.shapes(layers[0]).items() if role.endswith("_norm")}
            return {role: matrix(role, layers, spec) for role, spec in self._specs(layers).items()} | {
                role: Norm(vectors(role, layers, (len(layers), *shape)), model.norm_eps)
                for role, shape in norms.items()
            }

        groups: dict[Any, list[int]] = {}
        for layer, kind in enumerate(model.layer_kinds):
            groups.setdefault((kind, *self._specs([layer]).values()), []).append(layer)
        group_of = {layer: index for index, layers in enumerate(groups.values()) for layer in layers}
        outer = weights([None])  # The largest tensors come first, while the most memory is free.
        blocks = [Block(model, self.target, key[0], weights(layers)) for key, layers in groups.items()]
        column_scale = vectors(COLUMN_SCALE, [None], (model.width,)) if self.formats["embedding", None] else None
        order = [group_of[layer] for layer in range(model.layers)]
        return Decoder(model, self.target, outer, blocks, order, self.heads.keys, column_scale)

    def _specs(self, layers: Layers) -> dict[str, MatrixSpec]:
        shapes, specs = self.model.shapes(layers[0]), {}
        for role, shape in shapes.items():
            if len(shape) == 1:
                continue
            *experts, outputs, inputs = self.heads.shape(role, shape)
            quantization = self.formats[role, layers[0]]
            if role == "o" and self._block and not self.heads.keeps_blocks(self._block):
                quantization = None  # Holds the rounded values as floats, since rounding again would change them.
            specs[role] = MatrixSpec(
                layers=len(layers),
                outputs=outputs,
                inputs=inputs,
                split=self._splits[role, layers[0]],
                quantization=quantization,
                bias=f"{role}_bias" in shapes,
                experts=math.prod(experts),
                unit=self._block if self._block and role in _MLP else 1,
            )
        return specs
