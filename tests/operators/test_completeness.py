"""The table reaches every built-in operator, so that a new one can't go untested."""

from opweave.core.dispatch.overload import forget_routes, routed_ops
from opweave.operators import catalog
from opweave.operators.declare.declaration import declared
from tests.operators.harness import samples
from tests.operators.table import cases

# What a call on plain tensors with a NumPy reference can't describe. Each has tests of its own.
ELSEWHERE = {
    "uninitialised": {"empty_permuted", "empty_strided", "new_empty_strided"},
    "about layout": {
        *("resize", "resize_as", "set", "is_set_to", "as_strided_copy", "view_as_complex"),
        *("sym_stride", "sym_storage_offset", "_conj", "_neg_view"),
    },
    "only in place": {
        *("_fused_adam", "_fused_adamw", "_fused_sgd", "_scale_each", "_native_batch_norm_legit"),
        "fill_diagonal",
    },
    "a shortcut for clip_grad_norm_": {"_norm_of_each"},
    "ragged": {"_pack_padded_sequence", "_pad_packed_sequence"},
    "quantized": {
        *("quantize_per_tensor", "quantize_per_channel", "dequantize", "int_repr", "qscheme"),
        *("q_scale", "q_zero_point", "q_per_channel_axis", "q_per_channel_scales"),
        "q_per_channel_zero_points",
    },
}


def test_every_operator_is_in_the_table_or_reached_from_it():
    catalog.load_all()
    forget_routes()
    reached = set()
    for entry in cases().values():
        for sample in samples(entry, entry.dtypes[:1]):
            if all(array.size < 1000 for array in sample.arrays):
                sample.run_with_backward()
        # A layer that loads on first use makes all routes start afresh.
        reached |= {op._opname.removesuffix("_") for op in routed_ops}
    missing = declared.keys() - reached.union(*ELSEWHERE.values())
    assert sorted(name for name in missing if not name.endswith(("_backward", "_grad"))) == []
