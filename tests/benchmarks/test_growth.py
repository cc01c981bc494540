import numpy as np

import opweave as torch
from benchmarks.growth import compiler, costs, operators
from tests.operators.table import Entry, T, call


def flags(function, monkeypatch):
    monkeypatch.setattr(torch, "measured", function, raising=False)
    monkeypatch.setattr(costs, "LEAST_SECONDS", np.inf)
    return operators.check(Entry("measured", None, [call(T(2, 3))]), None)


def test_a_linear_operator_is_not_flagged(monkeypatch):
    assert flags(lambda x: (x * 2).sum(0), monkeypatch) == []


def test_a_temporary_of_all_pairs_is_flagged(monkeypatch):
    found = flags(lambda x: (x[:, None] - x).sum(0), monkeypatch)
    assert "MB for inputs and results of" in found[0]


def test_time_is_flagged_only_if_it_stays_high(monkeypatch):
    small, large = (costs.Job(list, size, size) for size in (1, 10))
    pair = costs.Cost(small, 1.0, 1), costs.Cost(large, 100.0, 10)
    assert costs.outgrowing(*pair) == []
    monkeypatch.setattr(costs, "seconds", lambda _: 90.0)
    assert costs.outgrowing(*pair) == ["time x90 for a job x10"]


def test_the_compiler_is_measured(monkeypatch):
    monkeypatch.setattr(costs, "LEAST_SECONDS", np.inf)
    assert compiler.check("depth-views", 3) == []
