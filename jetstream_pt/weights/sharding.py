"""What a sharding file means: which dimension of each matrix is split over the devices."""

import re

from jetstream_pt.config import EngineConfig
from jetstream_pt.errors import ConfigError
from jetstream_pt.kernels import Split
from jetstream_pt.models import ModelConfig
from jetstream_pt.models.families import FAMILIES
from jetstream_pt.weights import names, sharding_file
from jetstream_pt.weights.names import Key, Names
from jetstream_pt.weights.sharding_file import Entry

# Listed in jetstream-pytorch's files, though no model of ours or theirs has a use for them.
_UNUSED = re.compile(r"freqs_cis|layers\.\*\.attention\.wqkv\.weight")
_LINEAR = ("q", "k", "v", "o", "gate", "up", "down", "head")
_EXPERTS = ("expert_gate", "expert_up", "expert_down")
_REQUIRED_VECTORS = ("attention_norm", "mlp_norm", "final_norm")

Axes = dict[int, Split]
_WEIGHT_AXES: Axes = {0: "out", 1: "in"}
_BLOCKWISE_AXES: Axes = {0: "in", 2: "out"}  # Stored as [input blocks, block, outputs].


def read_splits(model: ModelConfig, config: EngineConfig, devices: int) -> dict[Key, Split]:
    """The split of every matrix. The file is checked in full even where one device makes it moot."""
    blockwise = config.quantize_weights and "blockwise" in config.quantize_type
    name = FAMILIES[model.family].sharding
    name += "-blockwise-quant" if blockwise and name == "llama" else ""
    default = str(sharding_file.default_folder() / f"{name}.yaml")
    rules = _Rules(
        sharding_file.locate(config.sharding_config) if config.sharding_config else default, model, blockwise
    )

    splits: dict[Key, Split] = {}
    for key, shape in model.weights().items():
        if len(shape) > 1:
            splits[key] = rules.split(key)
        elif key[0] in _REQUIRED_VECTORS:
            rules.entry(key)
    if model.tied_head and ("head", None) in rules.weights:
        # One matrix serves as both, and the head is where its split matters.
        splits["embedding", None] = rules.split(("head", None))
    for layer, kind in enumerate(model.layer_kinds):
        if kind.experts and [splits[role, layer] for role in _EXPERTS] not in (["out", "out", "in"], [None] * 3):
            line = rules.entry(("expert_gate", layer)).line
            raise rules.error(line, "the experts' w1, w3 and w2 must have axes 1, 1 and 2, or all -1")
    if devices == 1:
        return dict.fromkeys(splits)
    sharding_file.warn_of_no_effect(rules.path, rules.overruled(config.quantize_weights))
    return splits


class _Rules:
    """A file's entries by role and layer; a layer of None is the wildcard."""

    def __init__(self, path: str, model: ModelConfig, blockwise: bool) -> None:
        self.path, self._model, self._names = path, model, Names(model)
        self.weights: dict[Key, Entry] = {}
        self._scales: dict[Key, Entry] = {}
        for entry in sharding_file.read_entries(path):
            self._add(entry)
        # Axis 1 of the blockwise layout lies within a block, so a file that splits it is written for [out, in].
        axes = {entry.axis for (role, _), entry in self.weights.items() if role in _LINEAR}
        self._blockwise = blockwise and (2 in axes or 1 not in axes)
        for entries, scale in ((self.weights, False), (self._scales, True)):
            for (role, _), entry in entries.items():
                self._check_axis(entry, self._axes(role, scale))

    def error(self, line: int, message: str) -> ConfigError:
        return ConfigError(f"{self.path}:{line}: {message}")

    def entry(self, key: Key) -> Entry:
        """An exact name beats the wildcard."""
        if entry := self.weights.get(key) or self.weights.get((key[0], None)):
            return entry
        name = self._names.native(key)
        raise ConfigError(
            f"{self.path} has no entry for {name}; add a line such as `{names.wildcard(name)[0]}: -1`, which replicates"
        )

    def split(self, key: Key) -> Split:
        return self._meaning(key[0], self.entry(key), scale=False)

    def overruled(self, quantized: bool) -> list[Entry]:
        """The lines that ask for a vector to lie otherwise than the kernels hold it."""
        lines = [entry for (role, _), entry in self.weights.items() if role.endswith("norm") and entry.axis == 0]
        followers = [(key, entry, False) for key, entry in self.weights.items() if key[0].endswith("_bias")]
        followers += [(key, entry, True) for key, entry in self._scales.items() if quantized]
        for (role, layer), entry, scale in followers:
            owner = role.removesuffix("_bias")
            if weight := self.weights.get((owner, layer)) or self.weights.get((owner, None)):
                split = self._meaning(owner, weight, scale=False)
                if self._meaning(role, entry, scale) != (split if split in self._axes(role, scale).values() else None):
                    lines.append(entry)
        return lines

    def _meaning(self, role: str, entry: Entry, scale: bool) -> Split:
        return None if entry.axis is None else self._axes(role, scale)[entry.axis]

    def _add(self, entry: Entry) -> None:
        scale = entry.name.endswith(names.SCALE_SUFFIX)
        pattern, layer = names.wildcard(names.plain(entry.name.removesuffix(names.SCALE_SUFFIX)))
        if _UNUSED.fullmatch(pattern):
            return
        if pattern not in self._names.roles:
            nearest = names.nearest(pattern, self._names.roles)
            nearest = nearest.replace("*", "*" if layer is None else str(layer)) + names.SCALE_SUFFIX * scale
            raise self.error(entry.line, f"unknown weight {entry.name!r}; the nearest is {nearest}")
        if layer is not None and layer >= self._model.layers:
            raise self.error(entry.line, f"there is no layer {layer}; the last is {self._model.layers - 1}")
        first = (self._scales if scale else self.weights).setdefault((self._names.roles[pattern], layer), entry)
        if first.axis != entry.axis:
            raise self.error(entry.line, f"{entry.name} was given another axis on line {first.line}; keep one of them")

    def _axes(self, role: str, scale: bool) -> Axes:
        if role in _EXPERTS:
            return {1: "out"} if scale else {2: "in"} if role == "expert_down" else {1: "out"}
        if role in _LINEAR and self._blockwise:
            return {0: "in", 1: "out"} if scale else _BLOCKWISE_AXES
        return {0: "out"} if scale or role.endswith(("norm", "_bias")) else _WEIGHT_AXES

    def _check_axis(self, entry: Entry, axes: Axes) -> None:
        axis = entry.axis
        if axis is None or axis in axes:
            return
        nearest = min(axes, key=lambda valid: abs(valid - axis))
        meanings = ", ".join(f"{valid} splits its {split}puts" for valid, split in axes.items())
        hint = "; axis 2 is for the blockwise quantize types" if axis == 2 and axes is _WEIGHT_AXES else ""
        raise self.error(
            entry.line,
            f"{entry.name} cannot be split on axis {axis}; the nearest valid axis is {nearest} "
            f"({meanings}, -1 replicates){hint}",
        )
