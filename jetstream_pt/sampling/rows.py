"""Two ways to run a function of one row over a batch, and to skip the work that a row has not asked for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

RowReader = Callable[[], Any]

_LANES = 128


class Rows(Protocol):
    def map(self, function: Callable[[RowReader], Any], inputs: Any, blank: Any, live: Array) -> Any:
        """`function` over the first `live` rows of `inputs`, stacked like `blank`, whose later rows are kept.

        It is handed a function that reads its row, so that a branch which is not taken copies nothing.
        """

    def most(self, value: Array) -> Array:
        """The largest value among the rows that run together. Control flow that depends on it stays control flow."""

    def when(self, wanted: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """`lax.cond` for one row."""

    def switch(self, index: Array, branches: Sequence[Callable[[Array], Any]], blank: Any) -> Any:
        """`lax.switch` for one row, giving `blank` past the last branch. A branch is told if the row is its own."""

    def add(self, row: Array, ids: Array, values: Array) -> Array:
        """`row` with finite float32 `values` added at `ids`. An id past its end is dropped."""


class Looped:
    """One row after another, for a CPU: a row stays in cache, and its result cannot depend on the batch."""

    def map(self, function: Callable[[RowReader], Any], inputs: Any, blank: Any, live: Array) -> Any:
        def run(row: Array, outputs: Any) -> Any:
            def take(array: Array) -> Array:
                return lax.dynamic_index_in_dim(array, row, keepdims=False, allow_negative_indices=False)

            def put(array: Array, value: Array) -> Array:
                return lax.dynamic_update_index_in_dim(array, value, row, 0, allow_negative_indices=False)

            return jax.tree.map(put, outputs, function(lambda: jax.tree.map(take, inputs)))

        return lax.fori_loop(0, live, run, blank)

    def most(self, value: Array) -> Array:
        return value

    def when(self, wanted: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return lax.cond(wanted, then, otherwise)

    def switch(self, index: Array, branches: Sequence[Callable[[Array], Any]], blank: Any) -> Any:
        return lax.switch(index, [*(partial(branch, jnp.bool_(True)) for branch in branches), lambda: blank])

    def add(self, row: Array, ids: Array, values: Array) -> Array:
        return row.at[ids].add(values, mode="drop")


class Vectorized:
    """All rows at once, for an accelerator. A branch runs for every row if any row takes it, and otherwise not."""

    _AXIS = "sampled_rows"

    def map(self, function: Callable[[RowReader], Any], inputs: Any, blank: Any, live: Array) -> Any:
        def run(row: Any, blank_row: Any) -> Any:
            return _select(lax.axis_index(self._AXIS) < live, function(lambda: row), blank_row)

        return jax.vmap(run, axis_name=self._AXIS)(inputs, blank)

    def most(self, value: Array) -> Array:
        return lax.pmax(value.astype(jnp.int32), self._AXIS).astype(value.dtype)

    def when(self, wanted: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        unchanged = otherwise()
        return lax.cond(self.most(wanted), lambda: _select(wanted, then(), unchanged), lambda: unchanged)

    def switch(self, index: Array, branches: Sequence[Callable[[Array], Any]], blank: Any) -> Any:
        result = blank
        for place, branch in enumerate(branches):
            mine = index == place
            result = self.when(mine, partial(branch, mine), partial(_same, result))
        return result

    def add(self, row: Array, ids: Array, values: Array) -> Array:
        # As a matmul. For a scatter a TPU sorts the ids of the whole batch, which alone compiles for ten seconds.
        blocks = ids[:, None] // _LANES == jnp.arange(-(-len(row) // _LANES))
        lanes = jnp.where(ids[:, None] % _LANES == jnp.arange(_LANES), values[:, None], 0)
        added = jnp.einsum("nb,nl->bl", blocks.astype(jnp.float32), lanes, precision="highest")
        return row + added.reshape(-1)[: len(row)]


def _same(value: Any) -> Any:
    return value


def _select(wanted: Array, then: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(wanted, a, b), then, otherwise)
