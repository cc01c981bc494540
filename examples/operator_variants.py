"""Write one variant of an operator, and get the others."""

import opweave as torch


@torch.library.define_with_variants("demo::decay_(Tensor(a!) self, Tensor rate) -> Tensor(a!)")
def decay_(x, rate):
    return x.mul_(1 - rate)


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def backward(ctx, grad):
    x, rate = ctx.saved_tensors
    return grad * (1 - rate), -grad * x


decay_.register_autograd(backward, setup_context=save_inputs)

for variant in (decay_.inplace, decay_.functional, decay_.out):
    print(variant._schema)

x, rate = torch.tensor([4.0, 8.0]), torch.tensor(0.25)
print("functional:", torch.ops.demo.decay(x, rate).tolist())
print("out:", torch.ops.demo.decay(x, rate, out=torch.empty(2)).tolist())


def decay_tail(x, rate):
    y = x.clone()
    decay_(y[1:], rate)
    return y.sum()


# Both transforms follow the write through the generated functional variant.
print("functionalized:", torch.func.functionalize(decay_tail)(x, rate).item())
print("gradient of the rate:", torch.func.grad(decay_tail, argnums=1)(x, rate).item())
