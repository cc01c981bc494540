import pickle
from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass

import pytest

from opweave.utils import _pytree as pytree

Point = namedtuple("Point", "x y")
TREE = {
    "b": [1, (2, None)],
    "a": Point(OrderedDict(k=3), defaultdict(list, d=4)),
    "q": deque([5], maxlen=2),
}


def test_round_trip():
    leaves, spec = pytree.tree_flatten(TREE)
    assert leaves == [1, 2, None, 3, 4, 5]
    assert repr(pytree.tree_unflatten(leaves, spec)) == repr(TREE)
    assert {spec} == {pickle.loads(pickle.dumps(spec))}
    with pytest.raises(ValueError, match="got 1 leaves"):
        spec.unflatten([1])


def test_paths():
    pairs = pytree.tree_leaves_with_path(TREE)
    assert pytree.keystr(pairs[3][0]) == "['a'].x['k']"
    assert pairs[0][0] == (pytree.MappingKey("b"), pytree.SequenceKey(0))
    assert all(pytree.key_get(TREE, path) == leaf for path, leaf in pairs)
    assert pytree.tree_map_with_path(lambda p, a, b: (len(p), a, b), [1], [2]) == [(1, 1, 2)]


def test_map():
    assert pytree.tree_map(max, {"a": 1, "b": 5}, {"b": 2, "a": 3}) == {"a": 3, "b": 5}
    assert pytree.tree_map_only(int | float, abs, [-1, "x", (-2.0,)]) == [1, "x", (2.0,)]
    assert pytree.tree_map(len, [(1, 2)], is_leaf=lambda x: isinstance(x, tuple)) == [2]
    assert pytree.tree_all_only(int, lambda x: x > 0, TREE)


@pytest.mark.parametrize("other", [(1, {"a": 2}), [1], [1, {"b": 2}], 3])
def test_map_refuses_another_structure(other):
    with pytest.raises(ValueError, match="mismatch"):
        pytree.tree_map(max, [1, {"a": 2}], other)


def test_registration():
    class Pair(tuple):
        pass

    assert pytree.tree_is_leaf(Pair((1, 2)))
    pytree.register_pytree_node(Pair, lambda pair: (list(pair), None), lambda xs, _: Pair(xs))
    assert pytree.tree_leaves(Pair((1, 2))) == [1, 2]
    with pytest.raises(ValueError, match="already registered"):
        pytree.register_pytree_node(Pair, list, tuple)


def test_dataclass():
    @dataclass
    class Output:
        loss: float | None
        logits: list

    pytree.register_dataclass(Output)
    assert pytree.tree_map(abs, Output(None, [-1])) == Output(None, [1])


def test_broadcast():
    spec = pytree.tree_structure(([1, 2], 3))
    assert pytree._broadcast_to_and_flatten((0, None), spec) == [0, 0, None]
    assert pytree._broadcast_to_and_flatten([0, None], spec) is None
