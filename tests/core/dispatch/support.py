import itertools

import opweave as torch
from opweave.core.dispatch.higher_order import HigherOrderOperator
from opweave.core.dispatch.modes import TorchDispatchMode

Key = torch.DispatchKey
_serial = itertools.count()


def fresh_name():
    return f"test_{next(_serial)}"


class Hop(HigherOrderOperator):
    def __init__(self):
        super().__init__(fresh_name())

    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


class Recorder(TorchDispatchMode):
    def __init__(self, log, label=None):
        super().__init__()
        self.log, self.label = log, label

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.log.append(self.label or func)
        return func(*args, **(kwargs or {}))


def plain_hop(kernel):
    """Return a higher-order operator with a CPU kernel and no autograd rule."""
    op = Hop()
    op.fallthrough(Key.AutogradCPU)
    op.py_impl(Key.CPU)(kernel)
    return op


def hop_with(*keys):
    op = Hop()
    for key in keys:
        op.py_impl(key)(lambda *args: None)
    return op


def define(lib, schema, kernel):
    """Define an operator with a CPU kernel and return its packet."""
    name = schema.partition("(")[0]
    lib.define(schema)
    lib.impl(name, kernel, "CPU")
    return getattr(getattr(torch.ops, lib.ns), name.partition(".")[0])
