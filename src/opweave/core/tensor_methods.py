"""Where `Tensor` gets the methods that upper layers define."""


class TensorMethods:
    """Operator declarations and `@tensor_method` fill this class. Its stub is generated."""

    __slots__ = ()
