"""Compiles plain functions, and compares them with eager calls."""

import opweave as torch
from opweave import fx
from opweave.compiler.backend import compile_graph
from opweave.compiler.ir import same_layout
from opweave.core import pytree


def graph_of(function, count):
    """A graph whose one node calls `function`, so that tracing it sees all that it does."""
    graph = fx.Graph()
    inputs = tuple(graph.placeholder(f"x{position}") for position in range(count))
    graph.output(graph.call_function(function, inputs))
    return fx.GraphModule({}, graph)


def compiled(function, *examples):
    return compile_graph(graph_of(function, len(examples)), examples)


def copies(args):
    return [
        x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x
        for x in args
    ]


def assert_same(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def kernels_of(function, *args, tolerance=1e-4):
    """What `function` is compiled to, after checking its results and what it did to its inputs."""
    own, theirs = copies(args), copies(args)
    run = compiled(function, *own)
    assert_same(run(*own), function(*theirs), tolerance)
    assert_same(own, theirs, tolerance)
    return run.kernels


class Model:
    """A module compiled for inference, whose every call is compared with an eager one."""

    def __init__(self, module, **options):
        self.module, self.graphs = module.eval(), []
        self.run = torch.compile(module, backend=self._backend, fullgraph=True, **options)

    def _backend(self, gm, examples):
        self.graphs.append(compile_graph(gm, examples))
        return self.graphs[-1]

    def kernels(self, *args):
        with torch.no_grad():
            found, expected = self.run(*args), self.module(*args)
        assert_same(found, expected)
        for mine, theirs in zip(*map(pytree.tree_leaves, (found, expected)), strict=True):
            assert same_layout(mine.shape, mine.stride(), theirs.stride())
        return self.graphs[-1].kernels


class Lambda(torch.nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)

    def forward(self, *args):
        return self.function(*args, *self.layers)
