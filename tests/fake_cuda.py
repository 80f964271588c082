"""CUDA's streams and graphs, imitated on the CPU with the rules that matter to a fit.

A capture runs nothing and may read nothing back. A replay repeats the same operations on the same memory, without the
Python around them. During a capture, no other thread may use the device.
"""

import threading
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from msi_fill.methods.papers import fitting


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.replays = [], [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing\nand more advice")
        for declared, given in zip(operation._schema.arguments, args, strict=False):
            if declared.alias_info and declared.alias_info.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(given)]
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.data.copy_(before)

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for operation, args, kwargs, kept in self.calls:
            for old, new in zip(tree_leaves(kept), tree_leaves(operation(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)

    def reset(self):
        self.calls = None


class Stream:
    def __init__(self, device):
        self.polls = 0

    def query(self):
        self.polls += 1
        return self.polls % 2 == 0


def install(monkeypatch, refuse=False):
    """Returns the list that the graphs are put in. With `refuse`, a capture fails at its end."""
    graphs, users = [], []

    @contextmanager
    def use(stream):
        users.append((threading.get_ident(), stream))
        try:
            assert len(set(users)) == 1, "two threads use the device at once"
            yield
        finally:
            users.pop()

    @contextmanager
    def capture(graph, stream):
        assert users[-1][1] is stream
        graphs.append(graph)
        try:
            with graph:
                yield
        finally:
            graph.undo()
        if refuse:
            raise RuntimeError("CUDA error: capture invalidated\nand more advice")

    for name, fake in {"Stream": Stream, "stream": use, "CUDAGraph": Graph, "graph": capture}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(fitting, "stream_on", fitting.CudaStream)
    monkeypatch.setattr(fitting.CudaStream, "burst", 2)
    return graphs
