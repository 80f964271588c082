"""Copying the graph of a Dask array, so that its chunks are loaded again instead of being held in memory."""

from typing import Any

import dask.array as da
from dask._task_spec import Alias, Task, TaskRef, convert_legacy_graph
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph


class Reloadable:
    """`dask.graph_manipulation.bind` is meant for this, but leaves the dependencies of `Task` objects as they were."""

    def __init__(self, array: da.Array) -> None:
        self._array = array
        outputs = set(flatten(array.__dask_keys__()))
        graph = dict(array.dask.cull(outputs))  # without the other dates that it was sliced from
        nodes = convert_legacy_graph(graph).items()
        # Data that is in the graph already, or on a cluster, stays shared.
        self._work = {key: n for key, n in nodes if isinstance(n, Task | Alias) and key not in n.dependencies}
        self._data = {key: value for key, value in graph.items() if key not in self._work}
        self._is_loaded = not outputs <= self._work.keys()

    def after(self, gate: Delayed, label: str) -> da.Array:
        """The same array from tasks that are `label`'s own, none of which starts before `gate` is done."""
        if self._is_loaded:
            return self._array
        suffix = f"{label}-{str(gate.key)[-32:]}"
        renamed = {key: _renamed(key, suffix) for key in self._work}
        copies = dict(self._data)
        for key, node in self._work.items():
            copy = node.substitute(renamed, key=renamed[key])
            is_first = not any(needed in renamed for needed in node.dependencies)
            copies[renamed[key]] = Task(renamed[key], _second, TaskRef(gate.key), copy) if is_first else copy
        name = _renamed(self._array.name, suffix)
        graph = HighLevelGraph.from_collections(name, copies, [gate])  # type: ignore[list-item]
        return da.Array(graph, name, self._array.chunks, meta=self._array)


def _renamed(key: Any, suffix: str) -> Any:
    return (_renamed(key[0], suffix), *key[1:]) if isinstance(key, tuple) else f"{key}-{suffix}"


def _second(_: Any, value: Any) -> Any:
    return value
