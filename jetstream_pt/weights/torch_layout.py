"""Shards, quantizes and loads the weights of a model that is traced from PyTorch. Names are the model's own."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jetstream_pt import kernels
from jetstream_pt.config import EngineConfig
from jetstream_pt.errors import ConfigError
from jetstream_pt.kernels import Matrix, MatrixSpec, Quantization, Split, Target
from jetstream_pt.models import Model, naming
from jetstream_pt.weights import precision, sharding_file
from jetstream_pt.weights.layout import replicate, replicated
from jetstream_pt.weights.leftovers import report_leftovers
from jetstream_pt.weights.progress import progress_bar
from jetstream_pt.weights.tensors import Stored
from jetstream_pt.weights.verified import VerifiedTensors

if TYPE_CHECKING:
    from jetstream_pt.models.torch_program import TorchProgram


class TorchLayout:
    def __init__(self, program: "TorchProgram", config: EngineConfig, target: Target) -> None:
        self._program, self._target, self._plain = program, target, program.plain
        splits = self._listed_splits(config.sharding_config) if config.sharding_config else self._default_splits()
        formats = self._formats(config)
        self._specs = {
            name: MatrixSpec(1, *shape, splits[name], formats[name], bias=name in program.biased)
            for name, shape in program.matrices.items()
            if not (program.tied and name == program.embedding)
        }

    def abstract(self) -> Model:
        program, target = self._program, self._target
        kinds = {name: (shape, target.activation_dtype) for name, shape in program.parameters.items()}
        kinds |= {name: (buffer.shape, _narrow(buffer).dtype) for name, buffer in program.buffers.items()}
        return self._model(
            {name: kernels.abstract_matrix(target, spec) for name, spec in self._specs.items()},
            {name: jax.ShapeDtypeStruct(*kind, sharding=replicated(target)) for name, kind in kinds.items()},
        )

    def load(self, stored: Mapping[str, Stored], where: str, staged: bool) -> Model:
        program, target = self._program, self._target
        names, stored = set(stored) - {"embed_out.weight"}, dict(stored)
        if "embed_out.weight" in stored:  # What GPT-NeoX's checkpoints call the head.
            stored.setdefault(self._plain(f"{program.head}.weight"), stored["embed_out.weight"])
        for twins in program.shared:  # A checkpoint keeps a tied parameter under one of its names.
            if saved_as := [name for name in map(self._plain, twins) if name in stored]:
                stored |= dict.fromkeys(map(self._plain, twins), stored[saved_as[0]])
        shapes = dict(program.parameters)
        for name, spec in self._specs.items():
            shapes[f"{name}.weight"] = program.matrices[name][:: -1 if name in program.transposed else 1]
            shapes |= {f"{name}.bias": (spec.outputs,)} if spec.bias else {}
        # A buffer that was saved may have been trained.
        saved = {
            name: b.shape for name, b in program.buffers.items() if self._plain(name) in stored and b.dtype.kind == "f"
        }
        verified = VerifiedTensors(stored, where)
        for name, shape in (shapes | saved).items():
            verified.expect(self._plain(name), shape)
        known = (*shapes, *program.buffers, *(name for twins in program.shared for name in twins))
        report_leftovers(names.difference(map(self._plain, known)), program.config, where)

        with progress_bar("Loading weights", sum(map(math.prod, (shapes | saved).values())), update=staged) as bar:

            def read(name: str) -> np.ndarray:
                array = verified.read(self._plain(name))
                bar.update(array.size)
                return array

            matrices = {}
            for name, spec in self._specs.items():
                builder, weight = kernels.MatrixBuilder(target, spec, staged=staged), read(f"{name}.weight")
                builder.add(0, np.ascontiguousarray(weight.T if name in program.transposed else weight))
                if spec.bias:
                    builder.add_bias(0, read(f"{name}.bias").astype(np.float32))
                matrices[name] = builder.finish()
            arrays = {name: read(name).astype(target.activation_dtype) for name in program.parameters}
            for name, buffer in program.buffers.items():
                arrays[name] = _narrow(read(name).astype(buffer.dtype) if name in saved else buffer)
        return self._model(matrices, {name: replicate(target, array, staged) for name, array in arrays.items()})

    def _model(self, matrices: Mapping[str, Matrix], arrays: Mapping[str, Any]) -> Model:
        from jetstream_pt.models.torch_model import TorchModel

        return TorchModel(self._program, self._target, matrices, arrays)

    def _aliases(self, name: str) -> list[str]:
        """Returns the exact name, then the one with a star for every number."""
        return [self._plain(name), re.sub(r"(?<![^.])[0-9]+(?![^.])", "*", self._plain(name))]

    def _default_splits(self) -> dict[str, Split]:
        """What adds to the residual stream sums over its inputs; everything else is split by output."""
        program, width = self._program, self._program.config.width
        return {
            name: "in" if name in program.after_attention or outputs == width != inputs else "out"
            for name, (outputs, inputs) in program.matrices.items()
        }

    def _listed_splits(self, path: str) -> dict[str, Split]:
        program, path = self._program, sharding_file.locate(path)
        tensors = program.module.state_dict()
        ranks = {alias: tensor.ndim for name, tensor in tensors.items() for alias in self._aliases(name)}
        entries: dict[str, sharding_file.Entry] = {}
        for entry in sharding_file.read_entries(path):
            name, place = self._plain(entry.name), f"{path}:{entry.line}"
            if name not in ranks:
                raise ConfigError(
                    f"{place}: unknown weight {entry.name!r}; the nearest is {naming.nearest(name, ranks)}"
                )
            if entry.axis is not None and entry.axis >= ranks[name]:
                nearest = f"the nearest valid axis is {ranks[name] - 1}"
                raise ConfigError(f"{place}: {entry.name} cannot be split on axis {entry.axis}; {nearest}")
            if (first := entries.setdefault(name, entry)).axis != entry.axis:
                raise ConfigError(
                    f"{place}: {entry.name} was given another axis on line {first.line}; keep one of them"
                )
        splits: dict[str, Split] = {}
        for name in program.matrices:
            shared = (
                (program.head, program.embedding) if program.tied and name in (program.head, program.embedding) else ()
            )
            aliases = [alias for owner in shared or (name,) for alias in self._aliases(f"{owner}.weight")]
            axes = [entries[alias].axis for alias in aliases if alias in entries]
            if not axes:
                raise ConfigError(f"{path} has no entry for {aliases[0]}; add a line such as `{aliases[1]}: -1`")
            splits[name] = None if axes[0] is None else "in" if axes[0] != (name in program.transposed) else "out"
        matrices = {alias for name in program.matrices for alias in self._aliases(f"{name}.weight")}
        if self._target.mesh.size > 1:
            others = [entry for name, entry in entries.items() if name not in matrices and entry.axis is not None]
            sharding_file.warn_of_no_effect(path, others)
        return splits

    def _formats(self, config: EngineConfig) -> dict[str, Quantization | None]:
        program, quantization = self._program, precision.requested(config)
        formats = dict.fromkeys(program.matrices, quantization)
        if quantization:
            formats |= dict.fromkeys((program.embedding, program.head), replace(quantization, bits=8, block=None))
        aliases = {name: self._aliases(f"{name}.weight") for name in program.matrices}
        if program.tied:
            aliases[program.head] += aliases[program.embedding]
        return precision.with_exceptions(formats, aliases, config, self._plain)


def _narrow(array: np.ndarray) -> np.ndarray:
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
