"""The text of docs/parity.md."""

from __future__ import annotations

import statistics
import textwrap
from collections import defaultdict
from typing import Any

from tools.parity.comparison import GRADIENT_FLOOR, TOLERANCES

Verdicts = dict[str, dict[str, Any]]

_METHOD = f"""\
## Method

There is one architecture for each folder of `transformers.models` that the auto classes can load.
Nothing is downloaded.

1. Its default configuration is shrunk by the names of its fields, typically to two layers of width
   32. Inputs are guessed from the model's signature: a padded batch of text, images, video, sound
   or time series, with labels for a language model.
2. PyTorch builds the model, with a task's head if it has one. Noise is added to every weight, so
   that no zero or one hides a mistake. It runs in float32 and evaluation mode at first.
3. opweave builds the same model, loads those weights and runs the same inputs with the same seed.

| Compared | What | Tolerance |
|---|---|---|
| Outputs | Every tensor that the model returns | {TOLERANCES["outputs"]:g} |
| Gradients | Every parameter's, with the outputs weighted at random | {TOLERANCES["gradients"]:g} |
| Generation | Tokens and logits of three greedy steps | {TOLERANCES["generation"]:g} |
| Training | Outputs, gradients and running statistics after `train()`, with dropout | As above |
| bfloat16 | The model runs, and its outputs have the same dtypes | Values are not compared |

An error is a tensor's largest difference divided by its largest value under PyTorch. Some
gradients are only rounding noise, so each is divided by at least {GRADIENT_FLOOR:g} of the model's
largest. Shapes, dtypes and integers must be equal. All but the outputs are compared only where
PyTorch can run them.

- PyTorch promises no order in `topk` among equal values or with `sorted=False`, and opweave's
  differs. On both sides the sweep makes `topk` sort, and prefer the first of equal values.
- A model is not used if changing its weights' last bit moves PyTorch's own results by half the
  tolerance. The sweep then tries less noise, or other sizes.
- The models are tiny. They do not reach the kernels that serve only large tensors.

```sh
make parity                        # installs PyTorch in .venv-peer, and rewrites this page
make parity PARITY="--only llama"  # records and replays one architecture
make parity PARITY=--failures      # replays only what did not agree
```

PyTorch's results, about 3 GB, are kept in `.parity_cache`: delete it after changing the sweep. Each
architecture runs in a forked process with limits on time and memory.
"""


def _names(names: list[str]) -> str:
    return textwrap.fill(f"`{' '.join(names)}`", 100, break_on_hyphens=False) if names else "None."


def _reasons(verdicts: Verdicts) -> str:
    if not verdicts:
        return "None."
    grouped = defaultdict(list)
    for name, verdict in verdicts.items():
        grouped[verdict["reason"].replace("|", "\\|").replace("`", "'")].append(name)
    rows = [f"| {', '.join(names)} | `{reason}` |" for reason, names in grouped.items()]
    return "\n".join(["| Architectures | Reason |", "|---|---|", *rows])


def _errors(agreeing: Verdicts) -> str:
    rows = [
        "| Among those that agree | Architectures | Median error | Largest |",
        "|---|--:|--:|--:|",
    ]
    for kind in TOLERANCES:
        if errors := [v["errors"][kind] for v in agreeing.values() if kind in v["errors"]]:
            figures = f"{len(errors)} | {statistics.median(errors):.0e} | {max(errors):.0e}"
            figures = f"{len(errors)} | | " if "types" in kind else figures
            rows.append(f"| {kind} | {figures} |")
    return "\n".join(rows)


def page(verdicts: Verdicts, torch_version: str, transformers_version: str) -> str:
    agreeing, disagreeing, failing, unbuilt = (
        {name: verdict for name, verdict in verdicts.items() if verdict["status"] == status}
        for status in ("agrees", "disagrees", "fails", "unbuilt")
    )
    partial = [name for name, verdict in agreeing.items() if verdict["partial"]]
    return f"""\
# Parity with PyTorch on transformers

**{len(agreeing)} of the {len(verdicts) - len(unbuilt)} architectures** of transformers \
{transformers_version} that this sweep can run under PyTorch {torch_version}
give the same results under opweave. `make parity` writes this page.

| Result | Architectures |
|---|--:|
| Agrees | {len(agreeing) - len(partial)} |
| Agrees on text, and was not given the images or sound that it also takes | {len(partial)} |
| Disagrees | {len(disagreeing)} |
| Raises an error under opweave | {len(failing)} |
| Could not be built or run under PyTorch, so not compared | {len(unbuilt)} |

{_errors(agreeing)}

{_METHOD}
## Disagrees

Rounding alone can put a model here. It may leave an input of ReLU on the other side of zero, which
changes gradients, or change one draw of a sampling decoder, and so all that follow.

{_reasons(disagreeing)}

## Raises an error under opweave

{_reasons(failing)}

## Not compared

The guessed configuration or inputs do not suit these, they are too sensitive to rounding, or they
need another package.

{_names(list(unbuilt))}

## Agrees on text only

{_names(partial)}

## Agrees

{_names([name for name in agreeing if name not in partial])}
"""
