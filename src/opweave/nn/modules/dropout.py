"""Layers that drop elements or channels while training."""

from __future__ import annotations

from typing import Any

from opweave.nn import functional as F
from opweave.nn.base.layers import FunctionLayer, describe
from opweave.nn.functional.dropouts import check_probability


class _DropoutNd(FunctionLayer):
    _further_names = ("training",)

    @classmethod
    def _settings(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        check_probability(arguments["p"])
        return arguments

    def extra_repr(self) -> str:
        return describe(self, "p", "inplace")


class Dropout(_DropoutNd, function=F.dropout, p=0.5, inplace=False): ...


class Dropout1d(_DropoutNd, function=F.dropout1d, p=0.5, inplace=False): ...


class Dropout2d(_DropoutNd, function=F.dropout2d, p=0.5, inplace=False): ...


class Dropout3d(_DropoutNd, function=F.dropout3d, p=0.5, inplace=False): ...


class AlphaDropout(_DropoutNd, function=F.alpha_dropout, p=0.5, inplace=False): ...


class FeatureAlphaDropout(_DropoutNd, function=F.feature_alpha_dropout, p=0.5, inplace=False): ...
