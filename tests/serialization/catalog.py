"""One object of each kind that people pickle, with a way to use it. It runs on PyTorch too.

    python -c "import catalog; catalog.write('files/NAME.json.xz')"

records what a library saves, and the results of using it.
"""

import base64
import copyreg
import io
import json
import lzma
import math
import pickle
import pickletools
from functools import partial
from pathlib import Path

import torch
from torch import distributions as D
from torch import nn, optim
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune, rnn
from torch.optim import lr_scheduler, swa_utils

KINDS = {}  # name: (make, use)


def x(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).sin().view(shape)


def add(name, make, use):
    assert name not in KINDS
    KINDS[name] = make, use


def layers(names, args=(), inputs=lambda: [x(2, 4)], label="", **options):
    for name in names.split():
        make = lambda name=name: getattr(nn, name)(*args, **options).eval()  # noqa: E731
        add(name + label, make, lambda layer: layer(*inputs()))


layers("""CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish
    PReLU ReLU ReLU6 RReLU SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink Identity
    Flatten Dropout Dropout1d AlphaDropout FeatureAlphaDropout""")
layers("Softmax Softmin LogSoftmax", [1])
layers("Threshold", [0.1, 2])
layers("LayerNorm RMSNorm LazyLinear", [4])
layers("Linear RNN GRU LSTM RNNCell GRUCell LSTMCell", [4, 2])
layers("LSTM", [4, 2, 2], label="-deep", bidirectional=True, proj_size=1)
layers("GroupNorm", [2, 4])
layers("Unflatten", [1, (2, 2)])
layers("Bilinear", [4, 4, 2], lambda: [x(2, 4)] * 2)
layers("Embedding EmbeddingBag", [3, 2], lambda: [torch.tensor([[0, 2]])])
layers("MultiheadAttention", [4, 2], lambda: [x(3, 4)] * 3)
layers("MultiheadAttention", [4, 2], lambda: [x(3, 4), x(3, 2), x(3, 2)], "-kv", kdim=2, vdim=2)
for activation in ("relu", "gelu"):
    options = {"label": f"-{activation}", "activation": activation, "batch_first": True}
    layers("TransformerEncoderLayer", [4, 2, 4], lambda: [x(2, 3, 4)], **options)
layers("TransformerDecoderLayer", [4, 2, 4], lambda: [x(3, 4)] * 2)
layers("Transformer", [4, 2, 1, 1, 4], lambda: [x(2, 3, 4)] * 2, batch_first=True)
for n in (1, 2, 3):
    image = lambda n=n: [x(2, 2, *[4] * n)]  # noqa: E731
    spots = lambda n=n: getattr(F, f"max_pool{n}d")(x(2, 2, *[4] * n), 2, return_indices=True)  # noqa: E731
    for names, args in {
        "Conv ConvTranspose": [2, 1, 2],
        "LazyConv LazyConvTranspose LPPool ConstantPad": [1, 2],
        "MaxPool AvgPool AdaptiveMaxPool AdaptiveAvgPool BatchNorm InstanceNorm": [2],
        "ZeroPad ReflectionPad ReplicationPad CircularPad": [1],
        "LazyBatchNorm LazyInstanceNorm": [],
    }.items():
        layers(" ".join(f"{name}{n}d" for name in names.split()), args, image)
    layers(f"Conv{n}d", [2, 1, 2], image, "-reflect", padding="same", padding_mode="reflect")
    layers(f"MaxUnpool{n}d", [2], spots)
    if n > 1:
        layers(f"Dropout{n}d", [], image)
        layers(f"FractionalMaxPool{n}d", [2, 2], image, _random_samples=x(2, 2, n).abs())
image = lambda: [x(1, 4, 2, 2)]  # noqa: E731
layers("Upsample UpsamplingNearest2d UpsamplingBilinear2d", [None, 2], image)
layers("PixelShuffle PixelUnshuffle ChannelShuffle LocalResponseNorm Unfold", [2], image)
layers("Softmax2d", [], image)
layers("SyncBatchNorm", [4], image)
layers("Fold", [2, 2], lambda: [x(4, 1)])
pair, signs = lambda: [x(2, 4), x(4, 2).t().abs()], lambda: x(4).sign()
layers("""L1Loss MSELoss SmoothL1Loss HuberLoss BCEWithLogitsLoss KLDivLoss PoissonNLLLoss
    SoftMarginLoss MultiLabelSoftMarginLoss HingeEmbeddingLoss CosineSimilarity PairwiseDistance""",
    [], pair)  # fmt: skip
classes = lambda: [x(2, 4), torch.tensor([0, 3])]  # noqa: E731
layers("CrossEntropyLoss NLLLoss MultiMarginLoss", [], classes)
layers("LinearCrossEntropyLoss", [4, 4], classes)
layers("AdaptiveLogSoftmaxWithLoss", [4, 4, [2], 2.0], classes)
layers("BCELoss", [], lambda: [x(4).abs()] * 2)
layers("MultiLabelMarginLoss", [], lambda: [x(2), torch.tensor([0, -1])])
layers(
    "GaussianNLLLoss TripletMarginLoss TripletMarginWithDistanceLoss",
    [],
    lambda: [*pair(), x(2, 4) + 2],
)
layers("MarginRankingLoss", [], lambda: [x(4), -x(4), signs()])
layers("CosineEmbeddingLoss", [], lambda: [x(4, 2), x(2, 4).t(), signs()])
layers("CTCLoss", [], lambda: [x(3, 1, 2), torch.tensor([[1]]), [3], [1]])


def linear():
    return nn.Linear(4, 2)


def run(layer):
    return layer(x(2, 4))


def tensors(module):
    return list(module.parameters())


add("Module", nn.Module, tensors)
add("Sequential", lambda: nn.Sequential(linear(), nn.ReLU()), run)
add("ModuleList", lambda: nn.ModuleList([linear()]), lambda o: run(o[0]))
add("ModuleDict", lambda: nn.ModuleDict({"a": linear()}), lambda o: run(o["a"]))
add("ParameterList", lambda: nn.ParameterList([x(2)]), lambda o: list(o.append(x(1))))
add("ParameterDict", lambda: nn.ParameterDict({"a": x(2)}), lambda o: list(o.values()))
add("DataParallel", lambda: nn.DataParallel(linear()), run)
add("AveragedModel", lambda: swa_utils.AveragedModel(linear()), run)


def reloaded(layer):
    layer.load_state_dict(layer.state_dict())
    return run(layer)


def pruned(*steps):
    layer = linear()
    for method, *args in steps:
        method(layer, "weight", *args)
    return layer


add("weight_norm", lambda: nn.utils.weight_norm(linear()), reloaded)
add("spectral_norm", lambda: nn.utils.spectral_norm(linear()), reloaded)
add("weight_norm-removed", KINDS["weight_norm"][0], lambda o: run(nn.utils.remove_weight_norm(o)))
add(
    "spectral_norm-removed",
    KINDS["spectral_norm"][0],
    lambda o: run(nn.utils.remove_spectral_norm(o)),
)
PRUNINGS = [
    (prune.identity,),
    (prune.l1_unstructured, 1),
    (prune.random_unstructured, 1),
    (prune.ln_structured, 1, 2, 1),
    (prune.random_structured, 1, 1),
    (prune.custom_from_mask, x(2, 4) > 0),
]
for step in PRUNINGS:
    add(step[0].__name__, lambda step=step: pruned(step), run)
add("PruningContainer", lambda: pruned(*PRUNINGS[:2]), lambda o: run(prune.remove(o, "weight")))
for name in ("weight_norm", "spectral_norm", "orthogonal"):
    make = lambda name=name: getattr(parametrizations, name)(linear()).parametrizations  # noqa: E731
    add(f"parametrizations.{name}", make, lambda o: o.weight())


def hooked():
    layer = linear()
    layer.handle = layer.register_forward_hook(slice, always_call=True)
    layer.register_load_state_dict_pre_hook("".format)
    return layer


def unhooked(layer):
    layer.handle.remove()
    return reloaded(layer)


add("hooks", hooked, unhooked)


def trained(optimizer):
    weights = optimizer.param_groups[0]["params"]

    def closure():
        optimizer.zero_grad()
        (loss := (weights[0] - 1).pow(4).sum()).backward()
        return loss

    optimizer.step(closure)
    return optimizer


OPTIMIZERS = """Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD LBFGS Muon NAdam RAdam RMSprop
    Rprop SGD"""
for name in OPTIMIZERS.split():
    kind = getattr(optim, name)
    options = {"LBFGS": {"max_iter": 2}, "SGD": {"momentum": 0.5}}.get(name, {})
    make = lambda kind=kind, o=options: trained(kind([nn.Parameter(x(2, 2))], **o))  # noqa: E731
    add(name, make, lambda o: trained(o).param_groups[0]["params"])


def sgd():
    return optim.SGD([nn.Parameter(x(2))], 0.1, 0.5)


def rates(schedule):
    found = []
    schedule.load_state_dict(schedule.state_dict())
    for _ in range(4):
        schedule.optimizer.step()
        schedule.step(*[1.0] * isinstance(schedule, lr_scheduler.ReduceLROnPlateau))
        found += schedule.get_last_lr()
    return torch.tensor(found)


for name, args in {
    "LambdaLR": [partial(pow, 0.5)],
    "MultiplicativeLR": [partial(pow, 0.5)],
    "StepLR": [2],
    "MultiStepLR": [[1, 3]],
    "ExponentialLR": [0.5],
    "ConstantLR": [],
    "LinearLR": [],
    "PolynomialLR": [],
    "CosineAnnealingLR": [3],
    "CosineAnnealingWarmRestarts": [2],
    "CyclicLR": [0.1, 1, 1],
    "CyclicLR-triangular2": [0.1, 1, 1, 1, "triangular2"],
    "CyclicLR-exp_range": [0.1, 1, 1, 1, "exp_range", 0.5],
    "OneCycleLR": [1, 9],
    "ReduceLROnPlateau": ["min", 0.5, 1],
}.items():
    kind = getattr(lr_scheduler, name.partition("-")[0])
    add(name, lambda kind=kind, args=args: kind(sgd(), *args), rates)
parts = lambda o: [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)]  # noqa: E731
add("SequentialLR", lambda: lr_scheduler.SequentialLR(o := sgd(), parts(o), [2]), rates)
add("ChainedScheduler", lambda: lr_scheduler.ChainedScheduler(parts(sgd())), rates)
for strategy in ("cos", "linear"):
    add(f"SWALR-{strategy}", lambda s=strategy: swa_utils.SWALR(sgd(), 1, 3, s), rates)


def density(distribution):
    """At a point that doesn't depend on how each library draws."""
    assert distribution.expand((3, *distribution.batch_shape)).sample().ndim
    support, shape = distribution.support, distribution.sample().shape
    if not support.is_discrete:
        return distribution.log_prob(D.transform_to(support)(torch.full(shape, 0.3)))
    is_vector = bool(distribution.event_shape)
    return distribution.log_prob(torch.tensor([0.0, 1] if is_vector else 1.0))


p, normal = torch.tensor([0.3, 0.7]), lambda: D.Normal(x(2), 2.0)
for names, args in {
    "Bernoulli Categorical Chi2 Dirichlet Exponential Geometric HalfCauchy HalfNormal": [p],
    "OneHotCategorical OneHotCategoricalStraightThrough Poisson StudentT": [p],
    "Beta Cauchy Gamma Gumbel InverseGamma Laplace LogNormal Normal Pareto Uniform Weibull": [
        p,
        p + 1,
    ],
    "Binomial Multinomial NegativeBinomial": [1, p],
    "RelaxedBernoulli RelaxedOneHotCategorical": [p[0].clone(), p],
    "MultivariateNormal": [p, p.diag()],
    "LowRankMultivariateNormal": [p, p.diag(), p],
    "Wishart": [3.0, p.diag()],
}.items():
    for name in names.split():
        add(name, lambda name=name, args=args: getattr(D, name)(*args), density)
add("Independent", lambda: D.Independent(normal(), 1), density)
add(
    "MixtureSameFamily",
    lambda: D.MixtureSameFamily(D.Categorical(p), normal()),
    lambda o: o.log_prob(p),
)
add(
    "TransformedDistribution",
    lambda: D.TransformedDistribution(normal(), D.ExpTransform().inv.inv),
    density,
)
for name, make in {
    **dict.fromkeys(
        ["Abs", "Exp", "Sigmoid", "Softmax", "Softplus", "StickBreaking", "Tanh"], list
    ),
    **dict.fromkeys(["LowerCholesky", "PositiveDefinite"], list),
    **dict.fromkeys(["Cat", "Stack"], lambda: [[D.ExpTransform(), D.TanhTransform()]]),
    "Affine": lambda: [1, 2],
    "Power": lambda: [p],
    "Reshape": lambda: [(2, 2), (4,)],
    "Compose": lambda: [[D.ExpTransform(), D.TanhTransform()]],
    "Independent": lambda: [D.ExpTransform(), 1],
    "CumulativeDistribution": lambda: [normal()],
}.items():
    kind = getattr(D, f"{name}Transform")
    add(
        kind.__name__, lambda kind=kind, make=make: kind(*make()), lambda o: o.inv(o(x(2, 2).abs()))
    )


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return NotImplemented


class Marked(torch.Tensor):
    pass


class Traced(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = linear(), nn.Parameter(x(2))

    def forward(self, x, shift=1):
        return F.gelu(torch.relu(self.layer(x)) * self.scale).sum(0)[:1] + shift


class Forms(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4))

    def forward(self, x: torch.Tensor):
        first, second = torch.split(self.layers(x), 1)
        first = first[..., :4] / math.sqrt(x.shape[1])
        second += F.softplus(-first).to(torch.float32) ** 2
        mixed = torch.einsum("ij,ik->jk", first, second).masked_fill(first < 0, -math.inf)
        return torch.cat([mixed.softmax(dim=-1), 1 / x]), torch.special.erf(x)


def drawn(generator):
    return torch.rand(3, generator=generator)


def moved(generator):
    drawn(generator)
    return generator


def same(value):
    return value


def fields(result):
    return [getattr(result, name) for name in result.__match_args__]


add(
    "tensors",
    lambda: [x(2, 3).t(), x(2).bfloat16(), x(2) > 0, x(2).abs().to(torch.uint16), x(0)],
    same,
)
add("meta", lambda: torch.empty(2, 3, device="meta"), lambda o: torch.ones(o.shape))
add("Parameter", lambda: [nn.Parameter(x(2)), nn.Buffer(x(2))], same)
add("storage", lambda: x(2).storage(), lambda o: torch.tensor(o.tolist()))
add("quantized", lambda: torch.quantize_per_tensor(x(4), 0.1, 3, torch.quint8), torch.dequantize)
add("Wrapper", lambda: Wrapper(x(2)), lambda o: o.inner)
add("Marked", lambda: x(2).as_subclass(Marked), same)
add("Generator", lambda: moved(torch.Generator().manual_seed(3)), drawn)
add("Generator-fresh", torch.Generator, drawn)
add("PackedSequence", lambda: rnn.pack_sequence([x(2), x(3)], False), rnn.pad_packed_sequence)
add("GraphModule", lambda: torch.fx.symbolic_trace(Traced()), run)
add("GraphModule-forms", lambda: torch.fx.symbolic_trace(Forms()), run)
add("max", lambda: x(2, 2).max(0), fields)
add("topk", lambda: x(2, 2).topk(1), fields)
add("linalg_qr", lambda: torch.linalg.qr(x(2, 2)), fields)
add("keys", lambda: linear().load_state_dict({}, strict=False), lambda o: x(len(o.missing_keys)))
add("state_dict", lambda: linear().state_dict(), lambda o: list(o.values()))
add("classes", lambda: [nn.ReLU, nn.Softsign], lambda o: [run(kind()) for kind in o])
FUNCTIONS = [
    F.relu,
    F.gelu,
    F.silu,
    F.softplus,
    F.normalize,
    torch.tanh,
    torch.special.expit,
    torch.linalg.norm,
]
add("functions", lambda: FUNCTIONS, lambda o: [run(each) for each in o])
KEYWORDS = {
    "size": x(2).shape,
    "dtype": torch.int8,
    "device": torch.device("cpu"),
}
add("keywords", lambda: KEYWORDS, lambda o: torch.ones(**o))
add(
    "TensorDataset",
    lambda: torch.utils.data.Subset(torch.utils.data.TensorDataset(x(3)), [1]),
    lambda o: o[0],
)
add("GradScaler", lambda: torch.amp.GradScaler("cpu"), lambda o: o.scale(x(1)))


def numbers(result):
    if isinstance(result, tuple | list):
        return [number for part in result for number in numbers(part)]
    return result.detach().double().flatten().tolist()


def outcome(name, value):
    torch.manual_seed(0)
    return numbers(KINDS[name][1](value))


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def names_in(value):
    """The classes and functions that a plain pickle names."""
    found = pickletools.genops(pickle.dumps(value, 2))
    return sorted(
        {
            text
            for op, text, _ in found
            if op.name == "GLOBAL" and text.startswith(("torch", "opweave"))
        }
    )


def attributes_in(value):
    """The names in the pickled state of each class's instances, less those of every module."""
    found, usual = {}, set(vars(nn.Module())) if type(value) is not nn.Module else set()

    class Walker(pickle.Pickler):
        def reducer_override(self, each):
            if not isinstance(each, type) and type(each).__module__.startswith(
                ("torch", "opweave")
            ):
                make, _, state, *_ = (
                    (*recipe, None)
                    if type(recipe := each.__reduce_ex__(2)) is tuple
                    else [None] * 3
                )
                if make is copyreg.__newobj__ and isinstance(state, dict):
                    tables = [
                        f"{t}.{k}"
                        for t in ("_parameters", "_buffers", "_modules")
                        for k in state.get(t, ())
                    ]
                    found[type(each).__name__] = sorted(
                        {*state, *tables} - usual - {"_validate_args"}
                    )
            return NotImplemented

    Walker(io.BytesIO(), 2).dump(value)
    return found


def record(name):
    torch.manual_seed(0)
    value = KINDS[name][0]()
    files, facts = {"saved": saved(value)}, {"names": [], "attributes": {}}
    if name != "Wrapper":  # PyTorch's plain pickle fails on its layout.
        files["pickled"] = pickle.dumps(value)
        facts = {"names": names_in(value), "attributes": attributes_in(value)}
    return (
        facts
        | {"outcome": outcome(name, value)}
        | {k: base64.b64encode(v).decode() for k, v in files.items()}
    )


def reopened(entry):
    yield torch.load(io.BytesIO(base64.b64decode(entry["saved"])), weights_only=False)
    if "pickled" in entry:
        yield pickle.loads(base64.b64decode(entry["pickled"]))


def write(path):
    entries = {}
    for name in KINDS:
        try:
            entries[name] = record(name)
        except Exception as error:
            print(f"{name}: {error!r}")
    Path(path).write_bytes(lzma.compress(json.dumps(entries).encode()))


def attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return repr(error)


def outcomes(name, entry):
    return [outcome(name, value) for value in reopened(entry)]


def report(*paths):
    """Print this library's own record, and the results of using it and the given ones."""
    own = {name: attempt(record, name) for name in KINDS}
    records = [own, *(json.loads(lzma.decompress(Path(path).read_bytes())) for path in paths)]
    results = [{k: attempt(outcomes, k, v) for k, v in each.items()} for each in records]
    print(json.dumps([records, results]))
