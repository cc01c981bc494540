"""Tracing a graph ahead of time, so that a backend sees only functional aten operators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from opweave.amp.autocast_mode import get_autocast_dtype
from opweave.capture.faults import report_fault
from opweave.compiler.ir import UnsupportedGraphError
from opweave.compiler.plans import Plan, Specialise
from opweave.compiler.program import below_autograd
from opweave.compiler.running import Runner, is_symbolic
from opweave.compiler.sizes import Sizes
from opweave.compiler.tracing import Pass, Trace, trace_graph
from opweave.core import dtypes, flags
from opweave.core.keys import (
    AUTOCAST,
    AUTOGRAD,
    GRAD_MODE,
    MAY_REQUIRE_GRAD,
    OWN_FLAGS,
    Key,
    bits,
    effective,
)
from opweave.core.state import state
from opweave.core.symbolic import ShapeEnv
from opweave.core.tensor import Tensor
from opweave.fake import FakeTensorMode
from opweave.fake.tensor import FakeTensor, fake_keys, fake_of
from opweave.fx import GraphModule
from opweave.native.locks import renewed_lock

Backend = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]

# Planning costs about as much as this many eager runs, so a call that is rare is not worth it.
RUNS_BEFORE_PLANNING = 8
# A trace gets this many programs without that wait. Most need only one or two.
_PROMPT_PROGRAMS = 16
_MOST_PLANS = 256
_MOST_TRACES = 16
_PLAIN_KEYS = bits(Key.CPU, Key.BackendSelect, Key.ADInplaceOrView) | (
    AUTOGRAD | AUTOCAST | GRAD_MODE | MAY_REQUIRE_GRAD | OWN_FLAGS
)
_facts = attrgetter("_shape", "_strides", "_dtype", "_keys")
_requires_grad = attrgetter("requires_grad")


def _settings() -> tuple[Any, ...]:
    """All that a trace depends on besides its inputs. The first says if kernels are the usual."""
    rounds = flags.matmul_precision.rounds() or flags.conv_precision.rounds()
    are_usual = flags.tuned_kernels.get() and not (rounds or flags.replaced_kernels.get())
    return (
        are_usual and state.default_device is None,
        state.keys,
        state.fresh_keys,
        dtypes.get_default_dtype(),
        get_autocast_dtype("cpu") if state.keys & AUTOCAST else None,
        flags.flash_attention.get(),
        flags.math_attention.get(),
        flags.prefers_math_attention.get(),
    )


def _waits(runs: int) -> bool:
    """Whether a rare call runs eagerly once more. A later one would then round differently."""
    return runs < RUNS_BEFORE_PLANNING and not flags.deterministic.get()


def _obstacle(args: Sequence[Any]) -> str | None:
    keys = state.keys
    for each in args:
        if isinstance(each, Tensor):
            keys |= each._keys
            if each._array is None or each.is_quantized:
                return "an input is not a plain CPU tensor"
        elif not (each is None or isinstance(each, int | float)):
            return f"an input is a {type(each).__name__}"
    if effective(keys) & ~_PLAIN_KEYS or state.interpreters:
        return "a mode, transform or tensor subclass must see each operator"
    return None if _settings()[0] else "a flag or a default device changes what operators do"


class Compiled:
    """Runs a graph through what `specialise` makes of its traces, or else as it is."""

    def __init__(self, gm: GraphModule, examples: Sequence[Any], specialise: Specialise) -> None:
        self._gm, self._specialise = gm, specialise
        placeholders = gm.graph.find_nodes(op="placeholder")
        self._models = [node.meta.get("val") for node in placeholders]
        self._weights = [i for i, node in enumerate(placeholders) if node.meta.get("static")]
        self._are_tensors = all(isinstance(each, Tensor) for each in examples)
        self._traces: dict[Any, list[tuple[Trace, ShapeEnv]]] = {}
        self._runners: dict[int, Runner | str] = {}  # by the identity of the trace
        self._misses = Counter[str]()
        self._attempts = Counter[Any]()
        # For each kind of call: its runner, why it has none, or how often it has been seen.
        self._plans: dict[Any, Runner | str | int] = {}
        self._latest: Runner | str = "not called yet"
        self._fault: str | None = None
        self._lock = renewed_lock()
        if _obstacle(examples) is None:
            self._plan(self._key(examples), examples)

    @property
    def kernels(self) -> list[str]:
        """The steps of the latest plan; those of its backward pass too, once that has run."""
        latest = self._latest
        return [f"eager: {latest}"] if isinstance(latest, str) else latest.kernels

    def _key(self, args: Sequence[Any]) -> Any:
        tensors, others = args, None
        if not self._are_tensors:
            tensors = [each for each in args if isinstance(each, Tensor)]
            others = tuple([
                repr(x) if isinstance(x, int | float) else isinstance(x, Tensor) or type(x)
                for x in args
            ])  # fmt: skip
        learns = tuple(map(_requires_grad, tensors)) if state.keys & GRAD_MODE else None
        return _settings(), learns, others, *map(_facts, tensors)

    def __call__(self, *args: Any) -> Any:
        key = self._key(args)
        runner = self._plans.get(key, 0)
        if type(runner) is int:
            runner = self._plan(key, args)
        return self._run(runner, *args) if type(runner) is Runner else self._gm.forward(*args)

    def behind_guards(self, gm: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        """The same, for a caller that checks the modes and all that `gm` says of its inputs."""
        runner = self._plans.get(self._key(examples)) if gm is self._gm else None
        if type(runner) is not Runner:
            return self
        pairs = zip(runner.trace.inputs, self._models, strict=True)
        fits = all(is_symbolic(own) or not is_symbolic(model) for own, model in pairs)
        return partial(self._run, runner) if fits else self

    def _run(self, runner: Runner, *args: Any) -> Any:
        values = runner.sizes_of(args)
        plan = runner.forward.find(values) or self._program(runner, values, args)
        if plan is None or (runner.trace.written and runner.cannot_write(args)):
            return self._gm.forward(*args)
        try:
            return runner(values, plan, args)
        except IndexError:
            if runner.trace.written or runner.trace.forward.has_effects:
                raise
        return self._gm.forward(*args)  # for its error, which unlike a kernel's names the index

    def _program(self, runner: Runner, values: Any, args: Sequence[Any]) -> Plan | None:
        if len(runner.forward.programs) >= _PROMPT_PROGRAMS:
            if len(self._misses) >= _MOST_PLANS:
                self._misses.clear()
            self._misses[repr(values)] += 1
            if _waits(self._misses[repr(values)] - 1):
                return None
        return runner.forward.make(values, args)

    def _plan(self, key: Any, args: Sequence[Any]) -> Runner | str | int:
        with self._lock:
            plan = self._plans.get(key, 0)
            if len(self._plans) >= _MOST_PLANS:
                counts = [each for each, seen in self._plans.items() if type(seen) is int]
                for each in counts or [next(iter(self._plans))]:
                    del self._plans[each]
            if isinstance(plan, int):
                found = _obstacle(args) or self._known_runner(key[:2], args)
                if not found and _waits(plan) and key[:2] in self._traces:
                    plan += 1
                else:
                    plan = self._latest = found or self._new_runner(key[:2], args)
            self._plans[key] = plan
            return plan

    def _known_runner(self, kind: Any, args: Sequence[Any]) -> Runner | str | None:
        trained = [i for i, each in enumerate(args) if getattr(each, "requires_grad", False)]
        for trace, env in self._traces.get(kind, ()):
            if (sizes := Sizes()).bind(trace.inputs, args, env.guards) and trained == trace.trained:
                return self._specialised(trace, sizes, args)
        return None

    def _new_runner(self, kind: Any, args: Sequence[Any]) -> Runner | str:
        traces = self._traces.setdefault(kind, [])
        if self._fault:
            return self._fault
        if self._attempts[kind] >= _MOST_TRACES:
            return f"it has been traced {_MOST_TRACES} times"
        self._attempts[kind] += 1
        reason = "its inputs are not as traced"
        for models, env in self._descriptions(args, symbolic=not traces):
            mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=env, static_shapes=True)
            try:
                trace = trace_graph(self._gm, models, mode)
            except UnsupportedGraphError as error:
                reason = str(error)
                continue
            except Exception as error:  # noqa: BLE001
                self._fault = report_fault(error)
                return self._fault
            if trace.backward is None:
                trace.forward.weights = [i for i in self._weights if i not in trace.written]
                trace.forward.updates = dict(enumerate(trace.written, trace.result_count))
            traces.append((trace, env))
            if (sizes := Sizes()).bind(trace.inputs, args, env.guards):
                return self._specialised(trace, sizes, args)
        return reason

    def _descriptions(self, args: Sequence[Any], symbolic: bool) -> list[tuple[Any, ShapeEnv]]:
        """Inputs to trace on: the graph's own if those are symbolic and fit, then the real ones."""
        found: list[tuple[Any, ShapeEnv]] = [(args, ShapeEnv())]
        free = [each for each in self._models if is_symbolic(each)]
        if symbolic and free and Sizes().bind(self._models, args, ()):
            models = []
            for model, given in zip(self._models, args, strict=True):
                if isinstance(model, FakeTensor):
                    model = fake_of(model, model.fake_mode, given._keys)
                    model._keys = fake_keys(given._keys, given)
                    model.requires_grad = given.requires_grad and not given.is_inference()
                models.append(model)
            first: Any = free[0]
            env = (
                first.fake_mode.shape_env if isinstance(first, FakeTensor) else first.node.shape_env
            )
            found.insert(0, (models, env))
        return found

    def _specialised(self, trace: Trace, sizes: Sizes, args: Sequence[Any]) -> Runner | str:
        if id(trace) not in self._runners:
            try:
                runner = self._runners[id(trace)] = Runner(trace, sizes, self._specialise, args)
                runner.forward.make(runner.sizes_of(args), args)
            except UnsupportedGraphError as error:
                self._runners[id(trace)] = str(error)
        return self._runners[id(trace)]


def aot_graph(gm: GraphModule, example_inputs: Sequence[Any], compile_inner: Backend) -> Compiled:
    """A callable like `gm`, which runs what `compile_inner` makes of its functional graphs.

    That gets the forward graph and, at the first backward pass, the backward graph.
    """
    compiled: dict[Pass, Callable[..., Any]] = {}

    def specialise(graph: Pass, sizes: Sizes, inputs: Sequence[Any]) -> Callable[..., Any]:
        if graph not in compiled:
            compiled[graph] = compile_inner(graph.module, inputs)
        count = len(inputs)

        def run(*args: Any) -> Any:
            with below_autograd():
                return compiled[graph](*args[:count])

        return run

    return Compiled(gm, example_inputs, specialise)
