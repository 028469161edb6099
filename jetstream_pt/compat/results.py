"""Tokens in the shapes that JetStream's engines report them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np


class SlotData(NamedTuple):
    tokens: np.ndarray  # [1, 1]
    valid: np.ndarray  # [1, 1]
    lengths: np.ndarray  # [1]


@dataclass(frozen=True, eq=False)
class ResultTokens:
    """A row for each slot: its token, whether that is valid, and the answer's length. It is already on the host."""

    data: np.ndarray

    tokens_idx = (0, 1)
    valid_idx = (1, 2)
    length_idx = (2, 3)
    samples_per_slot = 1

    def copy_to_host_async(self) -> None:
        pass

    def convert_to_numpy(self) -> Self:
        return self

    def get_result_at_slot(self, slot: int) -> SlotData:
        row = self.data[int(slot)][None]
        return SlotData(row[:, 0:1], row[:, 1:2], row[:, 2])
