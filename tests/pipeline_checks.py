"""Calls tiny pipelines in every way, and fails if an item's answer depends on the way."""

import numpy as np

from tools.libraries.recording import arrays
from tools.libraries.tiny_pipelines import GROUPS, answers

# Padding changes what these models hear or say.
PADDED = "automatic-speech-recognition in chunks", "text-to-audio"


def leaves(answer):
    return [value for _, value in arrays("", answer)]


def is_same(first, second):
    return len(first) == len(second) and all(
        a.shape == b.shape
        and (np.allclose(a, b, 1e-3, 1e-3) if a.dtype.kind == "f" else np.array_equal(a, b))
        for a, b in zip(first, second, strict=True)
    )


for group in GROUPS:
    for name, job in group():
        expected = [leaves(each) for each in answers(job, "one by one")]
        assert not is_same(*expected[:2]), f"{name} can't tell its inputs apart"
        for way in job.ways:
            found = [leaves(each) for each in answers(job, way)]
            assert len(found) == len(expected), (name, way)
            if name not in PADDED or way not in ("batches", "worker"):
                assert all(map(is_same, found, expected)), (name, way)
        print(name)
