"""The update rules. The expected values and the names of the state are PyTorch 2.13's."""

import numpy as np
import pytest

import opweave as torch
from opweave import optim

START = [[1.0, -2.0], [0.5, 3.0]]
RULES = [
    (
        "SGD",
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
        [4.824396, 3.295045, 0.119919, 3.967524],
        "momentum_buffer",
    ),
    (
        "SGD",
        {"momentum": 0.5, "dampening": 0.2},
        [0.631478, -0.976238, 0.08531, 1.666772],
        "momentum_buffer",
    ),
    (
        "Adam",
        {"amsgrad": True, "betas": (0.8, 0.5), "weight_decay": 0.1},
        [0.923148, -1.823262, -0.167481, 3.010259],
        "exp_avg exp_avg_sq max_exp_avg_sq step",
    ),
    (
        "AdamW",
        {"weight_decay": 0.1},
        [0.894419, -1.695185, -0.277354, 2.851644],
        "exp_avg exp_avg_sq step",
    ),
    (
        "RMSprop",
        {"centered": True, "momentum": 0.5},
        [-2.511475, -3.120143, -7.186504, 7.666949],
        "grad_avg momentum_buffer square_avg step",
    ),
    (
        "Adagrad",
        {"lr_decay": 0.1, "initial_accumulator_value": 0.3},
        [0.958322, -1.899179, 0.098178, 3.017424],
        "step sum",
    ),
    (
        "Adadelta",
        {"weight_decay": 0.1},
        [0.999379, -1.998891, 0.50242, 2.999667],
        "acc_delta square_avg step",
    ),
    (
        "Adamax",
        {"weight_decay": 0.1},
        [0.939469, -1.831935, -0.056461, 3.035526],
        "exp_avg exp_inf step",
    ),
    (
        "NAdam",
        {"decoupled_weight_decay": True, "weight_decay": 0.1},
        [0.646453, -1.760742, -0.212459, 2.838012],
        "exp_avg exp_avg_sq mu_product step",
    ),
    (
        "RAdam",
        {"weight_decay": 0.1},
        [1.148622, -1.786709, -0.332163, 2.908906],
        "exp_avg exp_avg_sq step",
    ),
    ("ASGD", {"t0": 3, "lambd": 0.1}, [0.403116, -2.304178, 0.314509, 1.718791], "ax eta mu step"),
    ("Rprop", {}, [0.9008, -1.906, -0.368576, 3.1875], "prev step step_size"),
    (
        "Adafactor",
        {"weight_decay": 0.1},
        [0.560489, -0.912851, -0.054634, 2.570207],
        "col_var row_var step",
    ),
]
every_rule = pytest.mark.parametrize(("name", "options"), [row[:2] for row in RULES])


def start(name, options, values=START, **more):
    param = torch.tensor(values, dtype=torch.float64, requires_grad=True)
    return param, getattr(optim, name)([param], **{"lr": 0.1} | options | more)


def train(param, optimizer, steps=range(8), sign=1):
    for step in steps:
        optimizer.zero_grad()
        reals = torch.view_as_real(param) if param.is_complex() else param
        (sign * (reals * (step + 1)).sin().sum()).backward()
        optimizer.step()
    return reals.detach().numpy()


@pytest.mark.parametrize(("name", "options", "expected", "state"), RULES)
def test_trajectory_and_state(name, options, expected, state):
    param, optimizer = start(name, options)
    np.testing.assert_allclose(train(param, optimizer).ravel(), expected, atol=1e-6)
    assert sorted(optimizer.state_dict()["state"][0]) == state.split()


@every_rule
def test_maximize_and_a_tensor_rate_change_nothing_else(name, options):
    other = start(name, options, maximize=True, lr=torch.tensor(0.1, dtype=torch.float64))
    np.testing.assert_allclose(train(*other, sign=-1), train(*start(name, options)))


@every_rule
def test_resuming_is_exact_and_leaves_the_checkpoint_alone(name, options):
    param, optimizer = start(name, options)
    twin, resumed = start(name, {}, train(param, optimizer, range(4)).tolist(), lr=5)
    resumed.load_state_dict(optimizer.state_dict())
    assert (train(twin, resumed, range(4, 8)) == train(param, optimizer, range(4, 8))).all()


@pytest.mark.parametrize(("name", "options"), [row[:2] for row in RULES[:-1]])
def test_a_complex_number_is_two_real_ones(name, options):
    param = torch.tensor([1 - 2j, 0.5 + 3j], dtype=torch.complex128, requires_grad=True)
    found = train(param, getattr(optim, name)([param], lr=0.1, **options))
    np.testing.assert_allclose(found, train(*start(name, options)))


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta"])
def test_a_differentiable_step_has_the_right_gradient(name):
    def stepped(values):
        param = values.clone()
        param.grad = values.cos()
        getattr(optim, name)([param], lr=0.1, weight_decay=0.1, differentiable=True).step()
        return param

    values = torch.tensor(START, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(stepped, (values,))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": -1}),
        ("SGD", {"nesterov": True}),
        ("Adam", {"betas": (0.9, 1.0)}),
        ("AdamW", {"eps": float("nan")}),
        ("Adam", {"lr": torch.ones(2)}),
        ("Rprop", {"etas": (1, 2)}),
        ("Adafactor", {"d": 0.5}),
    ],
)
def test_bad_options_are_refused(name, options):
    with pytest.raises(ValueError):
        start(name, options)


def test_an_older_checkpoint_loads():
    param, optimizer = start("AdamW", {})
    moments = {"step": 3, "exp_avg": torch.ones(2, 2), "exp_avg_sq": torch.ones(2, 2)}
    optimizer.load_state_dict({"state": {7: moments}, "param_groups": [{"params": [7], "lr": 0}]})
    assert train(param, optimizer, [0]).tolist() == START
    assert optimizer.state[param]["step"] == 4
    assert optimizer.state[param]["exp_avg"].dtype is torch.float64


@pytest.mark.parametrize(("search", "steepness"), [(None, 1), ("strong_wolfe", 100)])
def test_lbfgs_finds_the_bottom_of_a_curved_valley(search, steepness):
    x = torch.tensor([-1.2, 1.0], dtype=torch.float64, requires_grad=True)
    optimizer = optim.LBFGS([x], max_iter=500, line_search_fn=search, history_size=5)

    def closure():
        optimizer.zero_grad()
        loss = steepness * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
        loss.backward()
        return loss

    assert optimizer.step(closure).item() == pytest.approx(steepness * 0.44**2 + 2.2**2)
    assert x.tolist() == pytest.approx([1, 1], abs=1e-3)
