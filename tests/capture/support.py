"""What the tests of capture share."""

import opweave as torch


def compiled(function, **options):
    """`function` for the eager backend, with the graphs that it was given in `graphs`."""
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    result = torch.compile(function, backend=backend, **options)
    vars(result)["graphs"] = graphs
    return result


def plain(value):
    """A value in a form that `==` compares whole."""
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype, value.shape, value.requires_grad, repr(value.tolist())
    if isinstance(value, dict):
        return type(value).__name__, [(plain(k), plain(v)) for k, v in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [plain(each) for each in value]
    if hasattr(value, "__dict__") and not callable(value):
        return type(value).__name__, plain(vars(value))
    return type(value).__name__, repr(value)


def outcome(function, *args, **kwargs):
    try:
        return plain(function(*args, **kwargs))
    except Exception as error:
        return type(error), type(error.__context__), type(error.__cause__)
