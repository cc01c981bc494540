"""`torch._C._fft`, where PyTorch's pickles look for the functions of `torch.fft`."""

from opweave import fft as _family

globals().update({f"fft_{name}": each for name, each in vars(_family).items() if name[0] != "_"})
