"""Programs that grow in one way each, whose compiling and whose calls must grow no faster."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import opweave as torch
from benchmarks.growth.costs import FACTOR, Cost, Job, outgrowing
from opweave.nn import functional as F

_ROW = 4096
# Compiling works on small objects, so caches matter little.
_COMPILE_SLACK = 1.8


class Program(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    dynamic: bool = False


def _rows(count: int, trained: bool = False) -> torch.Tensor:
    return torch.rand(count, _ROW, requires_grad=trained)


def _stacked(layer: Callable[..., Any], depth: int, *args: Any, dynamic: bool = False) -> Program:
    def model(x: Any, *rest: Any) -> Any:
        for _ in range(depth):
            x = layer(x, *rest)
        return x

    return Program(model, args, dynamic)


def _dense(x: Any, weight: Any) -> Any:
    return F.layer_norm(x + F.linear(x, weight).relu(), (16,))


def _windows(x: Any) -> Any:
    length = x.shape[1]
    windows = F.pad(x, (0, (7 - length % 7) % 7)).view(2, -1, 7)
    return windows.softmax(-1).flatten(1)[:, :length]


def _modules(depth: int) -> Program:
    layers = [torch.nn.Linear(16, 16).requires_grad_(False) for _ in range(depth)]
    return Program(torch.nn.Sequential(*layers), (torch.rand(16, 16),))


def _scan(x: Any) -> Any:
    y = x.clone()
    for step in range(1, len(x)):
        y[step] += y[step - 1] * 0.5
    return y


def _filled(store: Callable[[Any, int, Any], Any]) -> Callable[[Any], Any]:
    def fill(x: Any) -> Any:
        y = torch.zeros_like(x)
        for step in range(len(x)):
            store(y, step, x[step].tanh())
        return y

    return fill


def _by_index(y: Any, step: int, row: Any) -> None:
    y[torch.full((1,), step)] = row


_STORES = {
    "rows": lambda y, step, row: y[step].copy_(row),
    "slices": lambda y, step, row: y[step : step + 1, 1:].copy_(row[1:]),
    "nested": lambda y, step, row: y.view(-1, 2, _ROW // 2)[:, 1][step].add_(row[::2]),
    "index-put": _by_index,
    "index-add": lambda y, step, row: y.index_add_(0, torch.full((1,), step), row[None]),
}


def _overwrite(x: Any) -> Any:
    for step in range(1, len(x)):
        x[step] = x[step - 1].tanh()
    return x[-1].sum()


def _mask(x: Any) -> Any:
    mask = torch.zeros(x.shape)
    for step in range(len(x)):
        mask[step, step:] = 1
    return x * mask


def _recur(read: Callable[[Any, int], Any]) -> Callable[[Any], Any]:
    def recur(x: Any) -> Any:
        state = 0
        for step in range(len(x)):
            state = (state + read(x, step)).tanh()
        return state

    return recur


def _over_rows(function: Callable[..., Any], trained: bool, count: int) -> Program:
    return Program(function, (_rows(count, trained),))


def _vectors(count: int, trained: bool = False) -> list[torch.Tensor]:
    return [torch.rand(16, requires_grad=trained) for _ in range(count)]


_LOOPS = {
    "scan": _scan,
    **{f"write-{name}": _filled(store) for name, store in _STORES.items()},
    "read-rows": _recur(lambda x, step: x[step]),
    "read-slices": _recur(lambda x, step: x[step : step + 1, 1:]),
    "read-index": _recur(lambda x, step: x[torch.full((1,), step)]),
    "unbind": lambda x: torch.stack([row.tanh() for row in x.unbind()]),
}
PROGRAMS: dict[str, Callable[[int], Program]] = {
    "depth-pointwise": lambda n: _stacked(lambda x: (x * x).tanh(), n, torch.rand(16)),
    "depth-dense": lambda n: _stacked(_dense, n, torch.rand(4, 16), torch.rand(16, 16)),
    "depth-dense-backward": lambda n: _stacked(
        _dense, n, torch.rand(4, 16), torch.rand(16, 16, requires_grad=True)
    ),
    "depth-dense-dynamic": lambda n: _stacked(
        _dense, n, torch.rand(4, 16), torch.rand(16, 16), dynamic=True
    ),
    "depth-windows": lambda n: _stacked(_windows, n, torch.rand(2, 65), dynamic=True),
    "depth-crops": lambda n: _stacked(lambda x: x[1:].tanh(), n, torch.rand(5000), dynamic=True),
    "depth-modules": _modules,
    "depth-views": lambda n: _stacked(lambda x: x.t().add_(1), n, torch.rand(4, 4)),
    "width": lambda n: Program(
        lambda x: sum([(x + i).softmax(0) for i in range(n)]), (torch.rand(16),)
    ),
    "inputs": lambda n: Program(lambda xs: sum(xs), (_vectors(n),)),
    "inputs-backward": lambda n: Program(lambda xs: [x.tanh() for x in xs], (_vectors(n, True),)),
    "inputs-dynamic": lambda n: Program(
        lambda xs: [x.tanh() for x in xs], ([torch.rand(2 + i) for i in range(n)],), True
    ),
    "inputs-written": lambda n: Program(lambda xs: [x.mul_(0.5) for x in xs][0], (_vectors(n),)),  # noqa: RUF015
    "outputs": lambda n: Program(lambda x: [x + i for i in range(n)], (torch.rand(16),)),
    "pieces": lambda n: Program(lambda x: torch.cat([x + i for i in range(n)]), (torch.rand(16),)),
    "write-input": partial(_over_rows, _overwrite, False),
    "write-constant": partial(_over_rows, _mask, False),
    **{name: partial(_over_rows, each, False) for name, each in _LOOPS.items()},
    **{f"{name}-backward": partial(_over_rows, each, True) for name, each in _LOOPS.items()},
}


def _call(function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    results = function(*args)
    results = results if isinstance(results, list) else [results]
    if roots := [each for each in results if each.requires_grad]:
        torch.autograd.backward(roots, [each.detach() for each in roots])


def jobs(name: str, size: int) -> tuple[Job, Job]:
    """Compiling a program, and calling what that gave last."""
    program, compiled = PROGRAMS[name](size), []

    def compiling() -> None:
        torch.compiler.reset()
        compiled[:] = [torch.compile(program.function, fullgraph=True, dynamic=program.dynamic)]
        _call(compiled[0], program.args)

    return Job(compiling, size, size), Job(lambda: _call(compiled[0], program.args), size, size)


def check(name: str, size: int) -> list[str]:
    costs = []
    for each in (size, size * FACTOR):
        compiling, calling = jobs(name, each)
        compiling.run()  # Kernels are compiled once for all programs, so they don't count.
        costs.append((Cost.of(compiling), Cost.of(calling)))
    (compiling, calling), (more_compiling, more_calling) = costs
    found = [f"a call takes {each}" for each in outgrowing(calling, more_calling)]
    compile_time = outgrowing(compiling, more_compiling, _COMPILE_SLACK)
    return found + [f"compiling takes {each}" for each in compile_time]


def checks(size: int) -> dict[str, Callable[[], list[str] | None]]:
    return {f"compiler/{name}": partial(check, name, size) for name in PROGRAMS}
