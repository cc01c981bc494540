import pytest

import opweave


@pytest.fixture(scope="session", autouse=True)
def libraries(tmp_path_factory):
    """Files where torchvision has its extensions. They are never opened."""
    (folder := tmp_path_factory.mktemp("site") / "torchvision").mkdir()
    for name in "_C.so", "image_stable.so":
        (folder / name).touch()
        opweave.ops.load_library(folder / name)
