import opweave
from opweave import nn


def test_converting_to_sync_batch_norm_keeps_tensors_and_results():
    norm, input = nn.BatchNorm1d(3, bias=False), opweave.randn(4, 3)
    norm(input)
    model = nn.Sequential(nn.Sequential(norm)).eval()
    expected = model(input)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(model)[0][0]
    assert type(converted) is nn.SyncBatchNorm
    assert converted.weight is norm.weight
    assert converted(input).equal(expected)
