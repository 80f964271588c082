"""Copying the graph of a Dask array, so that its chunks are loaded again instead of being held in memory."""

from typing import Any

import dask.array as da
from dask._task_spec import Alias, Task, TaskRef, convert_legacy_graph
from dask.base import clone_key
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph


def reloaded_after(array: da.Array, gate: Delayed) -> da.Array:
    """The same array from tasks of its own, none of which starts before `gate` is done.

    `dask.graph_manipulation.bind` is meant for this, but leaves the dependencies of `Task` objects as they were.
    """
    outputs = list(flatten(array.__dask_keys__()))
    graph = dict(array.dask.cull(set(outputs)))  # without the other dates that it was sliced from
    nodes = convert_legacy_graph(graph)
    # Data that is in the graph already, or on a cluster, stays shared.
    work = [key for key, node in nodes.items() if isinstance(node, Task | Alias) and key not in node.dependencies]
    renamed = {key: clone_key(key, gate.key) for key in work}
    if not all(key in renamed for key in outputs):
        return array
    copies = {key: value for key, value in graph.items() if key not in renamed}
    for key, new in renamed.items():
        copy = nodes[key].substitute(renamed, key=new)
        is_first = not any(needed in renamed for needed in nodes[key].dependencies)
        copies[new] = Task(new, _second, TaskRef(gate.key), copy) if is_first else copy
    name = clone_key(array.name, gate.key)
    return da.Array(HighLevelGraph.from_collections(name, copies, [gate]), name, array.chunks, meta=array)


def _second(_: Any, value: Any) -> Any:
    return value
