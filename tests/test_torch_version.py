import itertools
import operator

from packaging.version import Version

from opweave.torch_version import TorchVersion, __version__

VERSIONS = ["2.8", "2.13", "2.13.0", "2.13.0+cpu", "2.13.0+opweave.0.1.0", "2.13.0+1", "1!0.1"]
VERSIONS += ["2.13.0a0", "2.13.0rc1", "2.13.0.dev3", "2.13a1.dev1", "2.13.post1", "2.13-2", "v3"]
VERSIONS += ["2.13.post1.dev0", "2.13.0Beta", "2.13preview2", "0"]


def test_orders_as_packaging_does():
    comparisons = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
    for left, right, compare in itertools.product(VERSIONS, VERSIONS, comparisons):
        expected = compare(Version(left), Version(right))
        assert compare(TorchVersion(left), right) == expected
        assert compare(left, TorchVersion(right)) == expected
        assert compare(Version(left), TorchVersion(right)) == expected


def test_tuples_and_other_values():
    assert (2, 8) < __version__ < (2, 14)
    assert __version__ != "parrots"
    assert __version__ != 2
    assert {str(__version__): 1}[__version__] == 1
    assert Version(__version__).base_version == "2.13.0"
