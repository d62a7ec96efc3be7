"""Modules for the tests of `compile`, and a back end that takes no time."""

import logging
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from hetero.worker.compiling import compat


@pytest.fixture
def graphs(monkeypatch):
    """Those that were compiled, by a back end that runs them as they are."""
    found = []

    def back_end(graph, inputs, options, uncompiled):
        found.append(graph)
        return graph.forward

    monkeypatch.setattr(compat, "compile_graph", back_end)
    # Or pytest would listen to it, and torch would take the time to describe all that it traces.
    monkeypatch.setattr("torch._logging._internal.trace_log", logging.Logger("unheard"))
    return found


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4, padding_idx=0)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, ids):
        hidden = self.table(ids)
        for block in self.blocks:
            hidden = block(hidden)
        return hidden.sum(1)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * [1, 2, 3, 4, 5, 6][self.calls]


class Scaling(Counting):
    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Picky(nn.Module):
    def forward(self, x):
        if len(x) == 2:
            raise ValueError("two rows will not do")
        return x + 1 if torch.compiler.is_compiling() else x


class SlowToCompile(nn.Module):
    """In its worker, each compilation adds a line to `log`, and with gradients takes `seconds`."""

    def __init__(self, log, seconds):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        if not self.linear.weight.is_meta:

            def back_end(graph, inputs, options, uncompiled):
                time.sleep(seconds if torch.is_grad_enabled() else 0)
                with Path(log).open("a") as file:
                    file.write("compiled\n")
                return graph.forward

            compat.compile_graph = back_end

    def forward(self, x):
        return self.linear(x)


def halves(x):
    """Its branch breaks the graph."""
    doubled = x * 2
    return doubled.sin() if doubled.sum() > 0 else doubled.cos()


def lengths(texts):
    return [len(text) for text in texts]


class Graph(nn.Module):
    """Wide enough for generated code to use threads, among which an error ends the process."""

    def __init__(self):
        super().__init__()
        self.nodes = nn.Parameter(torch.randn(50, 64))

    def forward(self, edges):
        source, target = edges.unbind(1)
        sums = torch.zeros_like(self.nodes).index_add(0, target, self.nodes.index_select(0, source))
        return sums + self.nodes.detach()[edges].amax((0, 1))
