import numpy as np

import opweave as torch
from tests.operators.table import EVERYTHING, INTEGERS, Entry, T, always, call

PAIRS = [call(T(3, 4), T(4)), call(T(5), True), call(True, T(5))]
SHIFTS = [call(T(3, 4), T(4, low=0)), call(T(5), 2), call(1, T(5, low=0)), call(T(3), 100)]
TRUTHS = [call(T(values=[0, 0, 1, 2]), T(values=[0, 3, 0, 1])), call(T(3, 4), T(4))]
FLOATING = [(RuntimeError, call(T(3, dtype=torch.float32), 1))]
BITS = (*INTEGERS, torch.bool)

ENTRIES = [
    Entry("bitwise_and", np.bitwise_and, PAIRS, BITS, errors=FLOATING),
    Entry("bitwise_or", np.bitwise_or, PAIRS, BITS, errors=FLOATING),
    Entry("bitwise_xor", np.bitwise_xor, PAIRS, BITS, errors=FLOATING),
    Entry("bitwise_not", np.invert, [call(T(5))], BITS),
    Entry("bitwise_left_shift", np.left_shift, SHIFTS, INTEGERS, errors=FLOATING),
    Entry("bitwise_right_shift", np.right_shift, SHIFTS, INTEGERS, errors=FLOATING),
    Entry("logical_and", np.logical_and, TRUTHS, EVERYTHING, always(torch.bool)),
    Entry("logical_or", np.logical_or, TRUTHS, EVERYTHING, always(torch.bool)),
    Entry("logical_xor", np.logical_xor, TRUTHS, EVERYTHING, always(torch.bool)),
    Entry("logical_not", np.logical_not, [call(T(values=[0, 2]))], EVERYTHING, always(torch.bool)),
]
