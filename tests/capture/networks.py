"""Seeded random networks, and what happens to them between calls.

They reach the passes that small integer programs don't: packed and folded weights, layouts,
plans for varying sizes, and the backward kernels.
"""

import random
from math import inf, nan

import opweave as torch
from opweave import nn
from opweave.compiler.directives import graph_break
from opweave.nn import functional as F

# In each, `c` is the number of channels or features of `x`, and `n` is another. `{...}` makes a
# module or parameter once. `kept` is an earlier value.
ON_IMAGES = (
    *["{nn.Conv2d(c, n, 3, padding=1, bias=coin())}(x)"] * 2,
    "{nn.Conv2d(c, n, 1, stride=pick(1, 2), bias=coin())}(x)",
    "{nn.Conv2d(c, n, (3, pick(1, 2)), pick(1, 2), 2, pick(1, 2), pick(1, 1, 2))}(x)",
    "{nn.Conv2d(c, c, 3, pick(1, 2), 1, groups=c)}(x)",
    "{nn.BatchNorm2d(n, affine=coin())}({nn.Conv2d(c, n, pick(1, 3), padding=1)}(x))",
    "x + {nn.BatchNorm2d(c)}({nn.Conv2d(c, c, 3, padding=1)}(x)).tanh()",
    *("{nn.BatchNorm2d(c)}(x)", "{nn.GroupNorm(2, c)}(x)", "{nn.ConvTranspose2d(c, n, 2)}(x)"),
    *("F.max_pool2d(x, 3, 2, 1)", "F.avg_pool2d(x, 2, 1, 1)", "F.adaptive_avg_pool2d(x, (5, 4))"),
    *("x * {weight(c, 1, 1)} + {weight(1, c, 1, 1)}", "x * x.mean((2, 3), True).sigmoid()"),
    *("torch.cat([x, {nn.Conv2d(c, n, 1)}(x)], 1)", "F.pad(x, (1, 0, 0, 2))", "x[:, : c // 4 * 2]"),
    *("x.transpose(2, 3)", "x.contiguous(memory_format=torch.channels_last)"),
    *["x.flatten(2).transpose(1, 2)"] * 2,
)
ON_SEQUENCES = (
    *["{nn.Linear(c, n, bias=coin())}(x)"] * 3,
    "F.silu({nn.Linear(c, n)}(x)) * {nn.Linear(c, n, bias=coin())}(x)",
    "x + {nn.Linear(n, c)}(F.gelu({nn.Linear(c, n)}(x)))",
    "attend({nn.Linear(c, n)}(x), {nn.Linear(c, n, coin())}(x), {nn.Linear(c, n)}(x), {way()})",
    "attend(*{nn.Linear(c, 3 * n)}(x).chunk(3, -1), {way()})",
    *(
        "x @ {weight(c, n)}",
        "F.linear(x, {weight(n, c)} * 0.5, {weight(n)})",
        "x @ {weight(n, c)}.t()",
    ),
    "torch.addmm({weight(n)}, x.flatten(0, 1), {weight(c, n)}).view(x.shape[0], -1, n)",
    *("{nn.LayerNorm(c)}(x)", "{nn.RMSNorm(c, 1e-5)}(x)", "x * {weight(c)} - {weight(c)}"),
    "{nn.Conv1d(c, n, 3, pick(1, 2), 1)}(x.mT).mT",
    "x + {nn.Embedding(7, c)}(torch.arange(x.shape[1]) % 7)",
    "x + {nn.Buffer(torch.zeros(c))}.copy_(x.detach().mean((0, 1)))",
    "torch.cat([x[..., c // 2 :], -x[..., : c // 2]], -1)",
    *("torch.cat([x, x[:, -1:] * 2], 1)", "x - x.mean(1, True)", "x.softmax(-1) * 9"),
    "torch.stack([x, x.tanh()]).permute(1, 0, 2, 3).flatten(1, 2)",
)
ON_EITHER = (
    *("x.relu()", "F.gelu(x)", "0.5 * x * (1 + x.tanh())", "x.clone().relu_()", "x * 2 - 1"),
    *("x + kept if x.shape == kept.shape else x", "(kept := x)", "F.dropout(x, 0.2, training)"),
    *("x - x.sum(0) / 4", "x.contiguous()", "(graph_break(), x)[1]"),
)
# What the compiler computes in a way of its own, by the rank of `x`.
REWRITTEN = {
    4: (
        "{nn.Conv2d(32, 32, 3, padding=1)}({nn.Conv2d(c, 32, 1)}(x.repeat(1, 1, 1, 3)))",
        "{nn.BatchNorm2d(n)}({nn.Conv2d(c, n, 3, padding=1, bias=coin())}(x)).clamp(-3, 3)",
    ),
    3: (
        "({nn.Linear(c, n, coin())}(x.repeat(1, 3, 1)) / {weight(n)}).clamp(-3, 3)",
        "attend(x.tanh(), x, x.nan_to_num().tanh(), {pick(3, 4)})",
        "attend(x.nan_to_num().tanh(), x.nan_to_num().cos(), x, {pick(3, 4)})",
    ),
}


def attend(query, key, value, variant):
    query, key, value = (x.unflatten(-1, (2, -1)).transpose(1, 2) for x in (query, key, value))
    places = torch.arange(key.shape[2])
    if variant == 3:
        heard = (query @ key.mT / 3 - places * 0.1).softmax(-1) @ value
    elif variant == 4:
        hidden = places > places[:, None]
        heard = (query @ key.mT * 0.3).masked_fill(hidden, -inf).softmax(-1) @ value
    else:
        mask = places[None] <= key.shape[2] // 2 if variant == 2 else None
        heard = F.scaled_dot_product_attention(query, key, value, mask, is_causal=variant == 1)
    return heard.transpose(1, 2).flatten(2)


def _statement(rng, template, network, channels):
    """The template as a line of `forward`, whose modules and parameters join the network."""
    scope = {
        "torch": torch,
        "nn": nn,
        "c": channels,
        "n": rng.choice((4, 10, 16, 32, 34)),
        "coin": lambda: rng.random() < 0.5,
        "pick": lambda *choices: rng.choice(choices),
        "way": lambda: rng.randrange(5),
        "weight": lambda *shape: nn.Parameter(torch.randn(shape) / 2),
    }
    first, *rest = template.split("{")
    for part in rest:
        code, after = part.split("}")
        made, name = eval(code, scope), f"part{len(dir(network))}"
        setattr(network, name, made)
        first += f"self.{name}{after}"
    return f"c, n = {channels}, {scope['n']}; x = {first}"


def _forward(lines):
    body = ["kept, training = x, self.training", *lines, "return x, kept"]
    text = "\n    ".join(["def forward(self, x):", *body])
    scope = {
        "torch": torch,
        "F": F,
        "attend": attend,
        "graph_break": graph_break,
        "__name__": __name__,
    }
    exec(text, scope)
    return scope["forward"], text


def sample(seed, call):
    """An input. From the third call on, the sizes may be new."""
    rng = random.Random(seed)
    is_image, channels = rng.random() < 0.5, rng.choice((4, 8, 32))
    rng = random.Random(f"{seed} {call if call >= 2 and seed % 3 else 0}")
    batch, lengths = rng.choice((1, 2, 2, 5)), [rng.choice((1, 4, 7, 12, 15)) for _ in range(2)]
    shape = (
        (batch, channels, *(n + 3 for n in lengths)) if is_image else (batch, lengths[0], channels)
    )
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + call))


def disturbed(x, rng):
    """`x` with an extreme value in one element, or in the end of one of its last two axes."""
    x, place = x.clone(), [rng.randrange(size) for size in x.shape]
    if rng.random() < 0.6:
        place[1:] = [slice(None)] * (x.ndim - 1)
        place[-rng.randint(1, 2)] = slice(-rng.randint(1, 3), None)
    x[tuple(place)] = rng.choice((0.0, -1e9, 1e6, inf, -inf, nan))
    return x


def generate(seed, length=6, favourites=None):
    """A module, and its text. Each statement is kept only if it works on the first input."""
    rng, lines, x = random.Random(seed), [], sample(seed, 0)
    torch.manual_seed(seed)
    network = type("Network", (nn.Module,), {})().eval()
    for _ in range(length):
        templates = ON_EITHER if rng.random() < 0.3 else ON_IMAGES if x.ndim == 4 else ON_SEQUENCES
        if favourites and rng.random() < 0.4:
            templates = favourites[x.ndim]
        try:
            line = _statement(rng, rng.choice(templates), network, x.shape[1 if x.ndim == 4 else 2])
            with torch.no_grad():
                x = _forward([line])[0](network.eval(), x)[0]
        except (RuntimeError, ValueError):
            continue
        lines.append(line)
    type(network).forward, text = _forward(lines)
    return network, f"{text}\n{network}"


def _through_numpy(network, name, tensor):
    tensor.detach().numpy()[...] *= 0.75


def _replace(network, name, tensor):
    owner, _, attribute = name.rpartition(".")
    value = tensor.detach() * 0.5
    is_parameter = isinstance(tensor, nn.Parameter)
    setattr(network.get_submodule(owner), attribute, nn.Parameter(value) if is_parameter else value)


CHANGES = (
    lambda network, name, tensor: tensor.mul_(1.5),
    lambda network, name, tensor: tensor.data.add_(0.25),
    lambda network, name, tensor: tensor[:1].fill_(0.5),
    lambda network, name, tensor: setattr(tensor, "data", tensor.data * 0.5),
    lambda network, name, tensor: network.load_state_dict({name: tensor + 0.125}, strict=False),
    lambda network, name, tensor: torch._foreach_mul_([tensor], 1.25),
    _through_numpy,
    _replace,
)


def spoil_weights(network, value, rng):
    for tensor in network.state_dict().values():
        if tensor.ndim and rng.random() < 0.5:
            tensor[tuple(map(rng.randrange, tensor.shape))] = value


def change_a_weight(network, rng):
    weights = [item for item in network.state_dict(keep_vars=True).items() if item[1].ndim]
    if weights:
        with torch.no_grad():
            rng.choice(CHANGES)(network, *rng.choice(weights))
