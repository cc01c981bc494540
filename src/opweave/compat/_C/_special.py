"""`torch._C._special`, where PyTorch's pickles look for the functions of `torch.special`."""

from opweave import special as _family

globals().update(
    {f"special_{name}": each for name, each in vars(_family).items() if name[0] != "_"}
)
