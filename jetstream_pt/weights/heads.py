"""Fits any number of attention heads to any number of devices, without changing the output."""

from dataclasses import dataclass

import numpy as np

from jetstream_pt.models import ModelConfig
from jetstream_pt.weights.precision import Weight


@dataclass(frozen=True)
class HeadLayout:
    """For each head on the devices, the model's head that it holds; -1 is a head of zeros."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    head_dim: int

    @classmethod
    def fit(cls, model: ModelConfig, devices: int) -> "HeadLayout":
        """Copies of a KV head share out its queries. Takes the smallest pool, then the fewest query heads."""
        group = model.heads // model.kv_heads

        def cost(copies: int) -> tuple[int, int]:
            return -(-model.kv_heads * copies // devices), -(-group // copies)

        copies = min(range(1, group + 1), key=cost)
        per_device, share = cost(copies)
        keys = [head for head in range(model.kv_heads) for _ in range(copies)]
        queries = [
            head * group + i if i < group else -1 for head in range(model.kv_heads) for i in range(copies * share)
        ]
        spare = per_device * devices - len(keys)
        return cls((*queries, *[-1] * (spare * share)), (*keys, *[-1] * spare), model.head_dim)

    def shape(self, role: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if role == "o":
            return shape[0], len(self.queries) * self.head_dim
        if role in ("q", "k", "v"):
            return len(self.queries if role == "q" else self.keys) * self.head_dim, shape[1]
        return shape

    def keeps_blocks(self, block: int) -> bool:
        """Whether the output projection's quantization blocks survive: heads hold whole blocks, or stay in place."""
        return self.head_dim % block == 0 or all(head in (i, -1) for i, head in enumerate(self.queries))

    def arrange(self, role: str, weight: Weight) -> Weight:
        if role in ("q", "k", "v"):
            scales = None if weight.scales is None else self.arrange_rows(role, weight.scales)
            return Weight(self.arrange_rows(role, weight.values), scales, weight.block)
        if role != "o":
            return weight
        scales = weight.scales
        if scales is not None and weight.block:
            scales = scales[:, np.maximum(self._features(self.queries)[:: weight.block], 0) // weight.block]
        return Weight(self.arrange_rows("q", weight.values.T).T, scales, weight.block)

    def arrange_rows(self, role: str, array: np.ndarray) -> np.ndarray:
        """An array whose axis 0 runs over the outputs of `role`."""
        if role not in ("q", "k", "v"):
            return array
        features = self._features(self.queries if role == "q" else self.keys)
        if len(features) == len(array):
            return array
        arranged = array[np.maximum(features, 0)]
        arranged[features < 0] = 0
        return arranged

    def _features(self, heads: tuple[int, ...]) -> np.ndarray:
        return (np.array(heads)[:, None] * self.head_dim + np.arange(self.head_dim)).ravel()
