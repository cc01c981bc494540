"""opweave's side: run a recorded model and judge its results."""

from __future__ import annotations

from typing import Any

from tools.parity import running
from tools.parity.comparison import TOLERANCES, shares_of_tolerance


def replay(model_type: str, record: dict[str, Any]) -> dict[str, Any]:
    model = running.build(model_type, record["class"], record["config"])
    running.load_weights(model, record["weights"])
    results = running.evaluate(model, record["inputs"], "gradients" in record)
    if "generation" in record:
        results["generation"] = running.generation(model, record["inputs"])
    if "training outputs" in record:
        results |= running.training(model, record["inputs"])
    if "bfloat16 types" in record:
        results["bfloat16 types"] = running.bfloat16_types(model, record["inputs"])
    shares = shares_of_tolerance(results, record)
    for kind, (share, words) in shares.items():
        if share > 1:
            return {"status": "disagrees", "reason": f"{kind}: {words}"}
    errors = {kind: share * TOLERANCES[kind] for kind, (share, _) in shares.items()}
    return {"status": "agrees", "partial": record["partial"], "errors": errors}
