"""Rotary position embeddings: the frequencies of each scaling scheme."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Rope:
    """Dimension i of a head rotates with dimension i + head_dim / 2, by position x frequency i."""

    theta: float = 10000.0
    scaling: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_positions: int = 8192
    # Pairs that turn more than `fast_turns` times over the original context keep their frequency, those that turn
    # fewer than `slow_turns` times are slowed by `factor`, and the rest are blended.
    slow_turns: float = 1.0
    fast_turns: float = 4.0
    truncate: bool = True  # YaRN rounds the blended range out to whole pairs.
    amplitude: float = 1.0  # Multiplies the rotated queries and keys.

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Radians per position for each pair: float32[head_dim / 2]."""
        pairs = np.arange(head_dim // 2)
        base = self.theta ** (-2.0 * pairs / head_dim)
        if self.scaling == "llama3":
            turns = base * self.original_positions / (2 * math.pi)
            kept = np.clip((turns - self.slow_turns) / (self.fast_turns - self.slow_turns), 0, 1)
        elif self.scaling == "yarn":
            first, last = (self._pair_with(turns, head_dim) for turns in (self.fast_turns, self.slow_turns))
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_dim - 1)
            kept = 1 - np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
        else:
            kept = np.zeros_like(base)
        return (base * (kept + (1 - kept) / self.factor)).astype(np.float32)

    def _pair_with(self, turns: float, head_dim: int) -> float:
        return head_dim / 2 * math.log(self.original_positions / (2 * math.pi * turns), self.theta)
