"""`torch._C._linalg`, where PyTorch's pickles look for the functions of `torch.linalg`."""

from opweave import linalg as _family

globals().update({f"linalg_{name}": each for name, each in vars(_family).items() if name[0] != "_"})
