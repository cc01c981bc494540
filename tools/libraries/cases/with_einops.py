import einops
import torch
from einops.layers.torch import EinMix, Rearrange, Reduce


def operations():
    x = torch.randn(2, 4, 6, 6, requires_grad=True)
    yield "rearrange", einops.rearrange(x, "b c (h p) (w q) -> b (h w) (p q c)", p=2, q=3)
    yield "stack", einops.rearrange([x, x + 1], "n b ... -> b (n ...)")
    yield "repeat", einops.repeat(x, "b c h w -> b c (h 2) w k", k=3)
    for kind in "min", "max", "sum", "mean", "prod":
        reduced = einops.reduce(x, "b c (h 2) (w 2) -> b c h w", kind)
        yield kind, (reduced, torch.autograd.grad(reduced.sum(), x))
    yield "any", einops.reduce(x > 2, "b c h w -> b c", "any")
    yield "einsum", einops.einsum(x, x, "b c i k, b c j k -> b i j")
    packed, shapes = einops.pack([x, x[:, :, 0]], "b c *")
    yield "pack", (packed, einops.unpack(packed, shapes, "b c *"))
    yield "numpy", einops.asnumpy(x)


def layers():
    model = torch.nn.Sequential(
        Rearrange("b c h w -> b (h w) c"),
        EinMix("b t c -> b t d", weight_shape="c d", bias_shape="d", c=4, d=5),
        Reduce("b t d -> b d", "max"),
    )
    x = torch.randn(2, 4, 3, 3)
    yield "eager", model(x)
    yield "compiled", torch.compile(model, backend="eager")(x)
    flatten = torch.compile(
        lambda x: einops.rearrange(x, "b c h w -> (b h) (c w)"), backend="eager"
    )
    yield "function", flatten(x)
