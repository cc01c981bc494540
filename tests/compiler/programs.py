"""Seeded random programs with views, writes, broadcasts and reductions."""

import random

import opweave as torch


def _dim(rng, x):
    return rng.randrange(x.ndim)


def _sliced(rng, x):
    dim = _dim(rng, x)
    key = (*[slice(None)] * dim, slice(rng.randrange(x.shape[dim]), None, rng.choice([1, 1, 2])))
    return x[key]


def _partner(rng, x, pool):
    """A tensor that broadcasts to the shape of `x`."""
    fitting = [
        y
        for y in pool
        if y.ndim <= x.ndim
        and all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1], strict=False))
    ]
    return rng.choice(fitting)


def _write(rng, x, y):
    if 0 in x.stride() or (x.requires_grad and (x if x._base is None else x._base).is_leaf):
        return x + y
    write = rng.choice([x.add_, x.copy_, x.sub_, lambda _: x.mul_(0.5), lambda _: x.fill_(2)])
    return write(y.clone())


_OF_ANY = (
    lambda rng, x, y: x + y,
    lambda rng, x, y: x * y,
    lambda rng, x, y: y - x * rng.choice([-1, 0.5]),
    lambda rng, x, y: x.tanh(),
    lambda rng, x, y: x.clone(),
    lambda rng, x, y: x.detach(),
    lambda rng, x, y: x.reshape(-1),
    lambda rng, x, y: x.unsqueeze(rng.randint(0, x.ndim)) if x.ndim < 4 else x,
    lambda rng, x, y: x.expand(2, *x.shape) if x.ndim < 3 else x.contiguous(),
    lambda rng, x, y: x.sum(),
    _write,
    _write,
)
_ALONG_A_DIM = (
    lambda rng, x, y: x.transpose(_dim(rng, x), _dim(rng, x)),
    lambda rng, x, y: x.select(_dim(rng, x), 0),
    lambda rng, x, y: _sliced(rng, x),
    lambda rng, x, y: x.sum(_dim(rng, x), rng.random() < 0.5),
    lambda rng, x, y: x - x.mean(-1, True),
    lambda rng, x, y: x.amax(-1, rng.random() < 0.5),
    lambda rng, x, y: x.softmax(_dim(rng, x)),
    lambda rng, x, y: torch.cat([x, y.expand_as(x)], _dim(rng, x)),
    lambda rng, x, y: x @ x.mT / x.shape[-1] if x.ndim > 1 else x.flip(0),
)


def random_program(seed, length=10):
    """A function of three tensors, and values for them."""
    sizes = random.Random(seed).choices([1, 2, 3, 9, 19], k=3)
    generator = torch.Generator().manual_seed(seed)
    shapes = sizes, sizes[1:], (sizes[1], 1)
    inputs = [torch.randn(*shape, generator=generator, dtype=torch.float64) for shape in shapes]

    def program(*given):
        rng, pool = random.Random(seed), list(given)
        for _ in range(length):
            x = rng.choice(pool[-4:])
            step = rng.choice(_OF_ANY + _ALONG_A_DIM if x.ndim else _OF_ANY)
            pool.append(step(rng, x, _partner(rng, x, pool)))
        return [pool[-1], *rng.sample(pool, 2)]

    return program, inputs
