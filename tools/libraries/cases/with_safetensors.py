from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors import torch as st

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"


def files():
    values = (torch.arange(12.0) / 4).view(3, 4)
    tensors = {name: values.to(getattr(torch, name), copy=True) for name in DTYPES.split()}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3)}
    st.save_file(tensors, "a.safetensors", metadata={"format": "pt"})
    yield "bytes", np.frombuffer(Path("a.safetensors").read_bytes(), np.uint8)
    yield "file", st.load_file("a.safetensors")
    yield "memory", st.load(st.save(tensors))
    with safe_open("a.safetensors", "pt") as file:
        yield "slices", [file.get_slice("bfloat16")[1:, :2], file.get_slice("int64")[-1]]
    yield "float8", st.load(st.save({"x": values.to(torch.float8_e4m3fn)}))["x"].float()


def tied_weights():
    def model():
        layers = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
        layers[1].weight = layers[0].weight
        return layers

    st.save_model(model(), "a.safetensors")
    yield "names", sorted(st.load_file("a.safetensors"))
    st.load_model(other := model(), "a.safetensors")
    yield "loaded", other.state_dict()
