"""`GraphModule`: a module whose `forward` is generated from a graph."""

from __future__ import annotations

import copy
import hashlib
import linecache
import textwrap
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from opweave.core.tensor import Tensor
from opweave.fx import pickling
from opweave.fx.graph import Graph
from opweave.fx.naming import is_plain_name
from opweave.fx.node import fetch
from opweave.nn.modules.module import Module
from opweave.nn.parameter import Parameter


def _place(root: Module, path: str, value: Any, persistent: bool = True) -> None:
    """Set a dotted attribute, with empty modules for the owners that are missing."""
    *owners, name = path.split(".")
    for owner in owners:
        if getattr(root, owner, None) is None:
            root.add_module(owner, Module())
        root = getattr(root, owner)
    if getattr(root, name, None) is value:
        return
    if isinstance(value, Tensor) and not isinstance(value, Parameter):
        root.register_buffer(name, value, persistent)
    else:
        setattr(root, name, value)


def _is_saved(root: Module, path: str) -> bool:
    owner_path, _, name = path.rpartition(".")
    owner = fetch(root, owner_path) if owner_path else root
    return name in getattr(owner, "_buffers", ()) and name not in owner._non_persistent_buffers_set


def _copy_attr(from_module: Module, to_module: Module, target: str) -> None:
    _place(to_module, target, fetch(from_module, target), _is_saved(from_module, target))


# torchvision's feature extractor copies itself with these two.
_USER_PRESERVED_ATTRIBUTES_KEY = "_user_preserved_attributes"


# What PyTorch pickles in order to trace the code again.
_TRACING_FIELDS = (
    *("_graphmodule_cls_name", "_lineno_map", "_prologue_start", "_tracer_cls", "_tracer_extras"),
)


class _CodeOnlyModule(Module):
    def __init__(self, body: dict[str, Any]) -> None:
        self.__dict__ = body


class GraphModule(Module):
    """Runs `graph`, with the attributes and submodules that it names taken from `root`.

    After editing the graph in place, call `recompile`.
    """

    _shared_class: ClassVar[type[GraphModule]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # `forward` is looked up on the class, so each instance has a class of its own.
        base = vars(cls).get("_shared_class", cls)
        fields = {"_shared_class": base, "__module__": base.__module__}
        return object.__new__(type(base.__name__, (base,), fields))

    def __init__(
        self, root: Module | Mapping[str, Any], graph: Graph, class_name: str = "GraphModule"
    ) -> None:
        super().__init__()
        if not isinstance(root, Module | Mapping):
            raise RuntimeError(f"root must be a Module or a dict, not {type(root).__name__}")
        type(self).__name__ = class_name
        self.meta: dict[str, Any] = {}
        self.training = root.training if isinstance(root, Module) else True
        paths = (node.target for node in graph.nodes if node.op in ("get_attr", "call_module"))
        unique = list(dict.fromkeys(paths))
        # A module that is called must be there before the attributes inside it.
        inside = {p for p in unique if any(p[:i] in unique for i, c in enumerate(p) if c == ".")}
        for path in sorted(unique, key=lambda each: each.count(".") if each in inside else -1):
            if isinstance(root, Module):
                _copy_attr(root, self, path)
            elif path in root:
                _place(self, path, root[path])
            else:
                raise RuntimeError(f"the graph refers to {path!r}, which root lacks")
        self.graph = graph

    @property
    def graph(self) -> Graph:
        return self._graph

    @graph.setter
    def graph(self, graph: Graph) -> None:
        if not isinstance(graph, Graph):
            raise AssertionError(f"expected a Graph, not {type(graph).__name__}")
        self._graph, graph.owning_module = graph, self
        self.recompile()

    @property
    def code(self) -> str:
        """The source of `forward`."""
        return self._code

    def recompile(self) -> Any:
        """Generate `forward` from the graph as it is now."""
        code = self._graph.python_code("self")
        filename = f"<graph {hashlib.sha1(code.src.encode()).hexdigest()[:12]}>"
        # Tracebacks and `inspect` find the text here.
        linecache.cache[filename] = len(code.src), None, code.src.splitlines(True), filename
        scope = dict(code.globals)
        exec(compile(code.src, filename, "exec"), scope)
        type(self).forward = scope["forward"]  # type: ignore[method-assign]
        self._code = code.src
        return code

    def add_submodule(self, target: str, m: Module) -> bool:
        """Add `m` at a dotted path. False if something that is not a module is in the way."""
        owner: Any = self
        for name in target.split(".")[:-1]:
            owner = getattr(owner, name, None)
            if not (owner is None or isinstance(owner, Module)):
                return False
        _place(self, target, m)
        return True

    def delete_submodule(self, target: str) -> bool:
        """Remove the module at a dotted path. False if there is none."""
        owner: Any = self
        *owners, name = target.split(".")
        for each in owners:
            owner = getattr(owner, each, None)
        if not isinstance(getattr(owner, name, None), Module):
            return False
        delattr(owner, name)
        return True

    def delete_all_unused_submodules(self) -> None:
        nodes = self._graph.nodes
        used = [f"{node.target}." for node in nodes if node.op in ("get_attr", "call_module")]
        for path, _ in list(self.named_modules())[1:]:
            if not any(f"{path}.".startswith(p) or p.startswith(f"{path}.") for p in used):
                self.delete_submodule(path)

    def _readable(self, name: str) -> str:
        parts = [self._graph.python_code("self", verbose=True).src]
        parts += [m._readable(n) for n, m in self.named_children() if isinstance(m, GraphModule)]
        head = f"class {name if is_plain_name(name) else 'GraphModule'}(torch.nn.Module):\n"
        return head + textwrap.indent("\n".join(parts), "    ")

    def print_readable(self, print_output: bool = True) -> str:
        """The code of this module and its subgraphs, with each value's dtype and sizes."""
        text = self._readable(type(self).__name__)
        if print_output:
            print(text)
        return text

    def __str__(self) -> str:
        return f"{self!r}\n\n{self._code}"

    def _fields(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_code"}

    def _whole_recipe(self) -> tuple[Any, ...]:
        return _rebuild, (type(self)._shared_class, type(self).__name__, self._fields())

    def __reduce__(self) -> tuple[Any, ...]:
        """In PyTorch's form, where that can hold it."""
        code = self._graph.python_code("self")
        block = pickling.import_block(code.globals)
        if block is None or type(self)._shared_class is not GraphModule:
            return self._whole_recipe()
        fields = {key: value for key, value in self.__getstate__().items() if key != "_graph"}
        fields |= {"_code": code.src, "_graphmodule_cls_name": type(self).__name__}
        return reduce_graph_module, (fields, block)

    def __deepcopy__(self, memo: dict[int, Any]) -> GraphModule:
        return _rebuild(*copy.deepcopy(self._whole_recipe()[1], memo))

    def __copy__(self) -> GraphModule:
        return GraphModule(self, copy.deepcopy(self._graph), type(self).__name__)


def reduce_graph_module(body: dict[str, Any], import_block: str) -> GraphModule:
    fields = {key: value for key, value in body.items() if key not in _TRACING_FIELDS}
    fields["_graph"] = pickling.graph_of(body["_code"], import_block)
    return _rebuild(GraphModule, body.get("_graphmodule_cls_name", "GraphModule"), fields)


def _rebuild(cls: type[GraphModule], name: str, fields: dict[str, Any]) -> GraphModule:
    module: Any = cls.__new__(cls)
    type(module).__name__ = name
    module.__setstate__({"meta": {}} | fields)
    module.graph = fields["_graph"]
    return module
