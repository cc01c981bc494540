import opweave as torch


def test_a_linearization_serves_many_directions():
    result, slope = torch.func.linearize(torch.mul, torch.tensor(2.0), torch.tensor(3.0))
    one, zero = torch.tensor(1.0), torch.tensor(0.0)
    assert [result.item(), slope(one, zero).item(), slope(zero, one).item()] == [6, 3, 2]
