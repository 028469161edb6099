"""Builds a model on its devices, one tensor at a time, or just describes what that would give."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jetstream_pt import kernels
from jetstream_pt.config import EngineConfig
from jetstream_pt.errors import ConfigError
from jetstream_pt.kernels import Matrix, MatrixSpec, Target
from jetstream_pt.layers import Linear, RMSNorm
from jetstream_pt.layers.embedding import COLUMN_SCALE
from jetstream_pt.models import Model
from jetstream_pt.weights.checkpoint import Checkpoint, Tensors
from jetstream_pt.weights.handover import handed_over
from jetstream_pt.weights.layout import Layers, Layout, replicate, replicated
from jetstream_pt.weights.progress import progress_bar
from jetstream_pt.weights.random_weights import RandomWeights
from jetstream_pt.weights.reading import head_differs, holds_tower, read_tensors
from jetstream_pt.weights.source import ModelSource
from jetstream_pt.weights.tensors import Stored
from jetstream_pt.weights.torch_layout import TorchLayout

logger = logging.getLogger(__name__)


def abstract_model(source: ModelSource, config: EngineConfig, target: Target) -> Model:
    """Returns the model with sharded ShapeDtypeStructs for leaves. Reads no weights."""
    if source.torch_program:
        return TorchLayout(source.torch_program, config, target).abstract()
    return _layout(source, config, target).assemble(
        lambda role, layers, spec: kernels.abstract_matrix(target, spec),
        lambda role, layers, shape: jax.ShapeDtypeStruct(shape, np.float32, sharding=replicated(target)),
    )


def load_model(
    source: ModelSource,
    config: EngineConfig,
    target: Target,
    tensors: Mapping[str, Any] | None = None,
    *,
    staged: bool = False,
) -> Model:
    """Returns the model on its devices. `tensors`, which maps a checkpoint's names to arrays, replaces the files.

    A `staged` model is checked, quantized and cut, but waits in host memory: each leaf is a function that uploads it.
    Matrices that are already on the target's kind of accelerator wait there, and the function lays them out.
    """
    model = source.config

    def read() -> tuple[dict[str, Stored], str]:
        stored, where = read_tensors(source, tensors)
        if (staged or tensors is not None) and model.embedding.tied and head_differs(source, stored):
            raise ConfigError(f"the head in {where} differs from the embedding, and the running model ties the two")
        return stored, where

    # A layout checks the flags, and so comes before any download.
    if source.torch_program:
        return TorchLayout(source.torch_program, config, target).load(*read(), staged)
    layout = _layout(source, config, target)
    checkpoint: Tensors
    if tensors is None and source.fetch_weights is None:
        logger.warning("%s has random weights, so its answers will be noise", source.name)
        checkpoint = RandomWeights(model)
    else:
        stored, where = read()
        if staged and model.tower and not holds_tower(model, stored):  # A trainer has frozen it, so it stays as it is.
            model = layout.model = replace(model, tower=None)
            layout.formats = {key: layout.formats[key] for key in model.matrices}
        checkpoint = Checkpoint(stored, model, where)
        checkpoint.expect_published(layout.formats)
        checkpoint.warn_of_changes(layout.formats)
    if source.published and source.published.unapplied and not staged:
        message = "The quantization_config of %s would also round %s; only its weights' format is applied"
        logger.info(message, source.name, " and ".join(source.published.unapplied))
    with progress_bar("Loading weights", model.parameters, update=staged) as bar:
        loader = _Loader(layout, checkpoint, bar.update, staged)
        return layout.assemble(loader.matrix, loader.vectors)


def _layout(source: ModelSource, config: EngineConfig, target: Target) -> Layout:
    if source.published and config.quantize_weights:
        raise ConfigError(
            f"{source.name} is already quantized with {source.published.name}, so --quantize_weights would round it "
            "twice: leave out that flag and those that need it, such as --quantize_activation. `make serve` adds both "
            "unless it is run as `make serve PRECISION=`"
        )
    return Layout(source.config, config, target, source.formats)


class _Loader:
    def __init__(self, layout: Layout, checkpoint: Tensors, advance: Callable[[int], Any], staged: bool) -> None:
        self._layout, self._checkpoint, self._advance, self._staged = layout, checkpoint, advance, staged

    def matrix(self, role: str, layers: Layers, spec: MatrixSpec) -> Matrix:
        layout, checkpoint = self._layout, self._checkpoint
        if self._staged and isinstance(checkpoint, Checkpoint):
            matrix = handed_over(layout, checkpoint, role, layers, spec)
            if matrix is not None:
                return matrix
        builder = kernels.MatrixBuilder(layout.target, spec, self._staged)
        heads = layout.heads((role, layers[0]))
        for index, layer in enumerate(layers):
            # Rounding comes before padding, so that the number of devices cannot change it.
            for expert, weight in enumerate(checkpoint.matrices((role, layer), layout.formats[role, layer])):
                self._advance(weight.values.size)
                if spec.quantization and spec.quantization.ordered and weight.order is None:
                    weight = weight._replace(order=np.arange(weight.values.shape[1]))
                weight = heads.arrange(weight if spec.quantization else weight.real())
                builder.add(index, weight.values, weight.scales, weight.zeros, weight.order, expert=expert)
                del weight
            if spec.bias:
                bias = checkpoint.vector((f"{role}_bias", layer))
                for expert, row in enumerate(np.atleast_2d(bias)):
                    builder.add_bias(index, heads.arrange_outputs(row), expert=expert)
                self._advance(bias.size)
        return builder.finish()

    def vectors(self, role: str, layers: Layers, shape: tuple[int, ...]) -> Any:
        if role == COLUMN_SCALE:
            scale = self._checkpoint.column_scale()
            values = np.ones(shape, np.float32) if scale is None else scale
        else:
            declared, devices = self._layout.model.declared[role, layers[0]], self._layout.target.mesh.size
            assert not isinstance(declared, Linear)
            values = np.stack([self._checkpoint.vector((role, layer)) for layer in layers])
            self._advance(values.size)
            values = values + declared.offset if isinstance(declared, RMSNorm) else values[:, declared.placed(devices)]
        return replicate(self._layout.target, values, self._staged)
