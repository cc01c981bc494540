"""opweave's side: run a recorded model and judge its results."""

from __future__ import annotations

from typing import Any

import torch

from tools.parity import running
from tools.parity.comparison import (
    GRADIENT_FLOOR,
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    worst_error,
)


def replay(model_type: str, record: dict[str, Any]) -> dict[str, Any]:
    model = running.build(model_type, record["class"], record["config"])
    model.load_state_dict({k: torch.from_numpy(v) for k, v in record["weights"].items()})
    outputs = running.forward(model, record["inputs"])
    arrays = {name: running.to_array(output) for name, output in outputs.items()}
    errors = {"outputs": worst_error(arrays, record["outputs"])}
    if "gradients" in record:
        gradients = running.gradients(model, outputs)
        errors["gradients"] = worst_error(gradients, record["gradients"], GRADIENT_FLOOR)
    if "generation" in record:
        generated = running.generation(model, record["inputs"])
        errors["generation"] = worst_error(generated, record["generation"])
    verdict = {
        "status": "agrees",
        "partial": record["partial"],
        "errors": {kind: error for kind, (error, _) in errors.items()},
    }
    for kind, (error, words) in errors.items():
        if error > (GRADIENT_TOLERANCE if kind == "gradients" else OUTPUT_TOLERANCE):
            return {**verdict, "status": "disagrees", "reason": f"{kind}: {words}"}
    return verdict
