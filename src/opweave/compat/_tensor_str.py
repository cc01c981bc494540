"""`torch._tensor_str`: how tensors print."""

from opweave.operators.printing import get_printoptions, printoptions, set_printoptions
