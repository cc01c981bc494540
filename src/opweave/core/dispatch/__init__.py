"""The keyed dispatcher: operators, their kernels, and the bindings that call them."""
