import gc
import importlib
import pkgutil

from opweave import operators
from opweave.native.fingerprint import fingerprint
from opweave.operators.declare.pointwise import Pointwise


def test_every_built_in_formula_can_be_cached_on_disk():
    for module in pkgutil.walk_packages(operators.__path__, "opweave.operators."):
        importlib.import_module(module.name)
    formulas = {x.name: x.formula for x in gc.get_objects() if type(x) is Pointwise}
    assert {"rsqrt", "where"} <= formulas.keys()
    assert [name for name, formula in formulas.items() if fingerprint(formula) is None] == []
