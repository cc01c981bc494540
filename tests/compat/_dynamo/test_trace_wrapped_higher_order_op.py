import opweave as torch
from opweave.compat._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex


def test_batched_scalars_index_beside_other_tensors():
    table, rows, columns = torch.arange(6).view(2, 3), torch.tensor([1, 0]), torch.tensor([2, 0])
    with TransformGetItemToIndex():
        assert torch.vmap(lambda row: table[row, columns])(rows).tolist() == [[5, 3], [2, 0]]
        assert torch.vmap(lambda row: table[row][1:])(rows).tolist() == [[4, 5], [1, 2]]
