import subprocess
import sys

import onnxruntime

DECODER = """
import numpy as np, onnxruntime, torch, transformers
from opweave.cli.commands import run_command
from opweave.cli.models import _cache_argument

torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=50, hidden_size=16, intermediate_size=8, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2, initializer_range=0.5, eos_token_id=None,
)
model = transformers.LlamaForCausalLM(config).eval()
model.save_pretrained("llama")
run_command(["export", "llama", "--opset", "14"])

session, prompt = onnxruntime.InferenceSession("model.onnx"), [3, 14, 15]
tokens, past = list(prompt), [np.zeros((1, 2, 0, 4), np.float32)] * 4
for _ in range(6):
    seen = past[0].shape[2]
    given = [tokens[seen:]], [[1] * len(tokens)], [range(seen, len(tokens))]
    names = [each.name for each in session.get_inputs()]
    logits, *past = session.run(None, dict(zip(names, [*map(np.array, given), *past])))
    tokens.append(int(logits[0, -1].argmax()))
assert tokens == model.generate(torch.tensor([prompt]), max_new_tokens=6)[0].tolist()

# The library's own classes as inputs and outputs.
def call(length, seen):
    with torch.no_grad():
        _, cache = model(torch.arange(seen)[None]).values()
    return {"input_ids": torch.arange(length)[None], _cache_argument(model): cache}

Dim = torch.export.Dim
shapes = {"input_ids": {1: Dim("new")}, _cache_argument(model): [{2: Dim("seen")}] * 4}
program = torch.export.export(model, (), call(2, 3), dynamic_shapes=shapes)
got, want = program.module()(**call(1, 5)), model(**call(1, 5))
assert type(got) is type(want) and got[1].get_seq_length() == 6
torch.testing.assert_close(got.logits, want.logits)
"""
QUANTIZED = """
import pytest, torch, transformers
from opweave.cli.commands import run_command

config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
model, ids = torch.quantize(transformers.GPT2LMHeadModel(config).eval()), torch.tensor([[3, 7]])
model.tie_weights()
model.save_pretrained("rounded")
again = type(model).from_pretrained("rounded", ignore_mismatched_sizes=True)
torch.testing.assert_close(again(ids).logits, model(ids).logits, atol=1e-4, rtol=0)
assert again.lm_head.weight is again.transformer.wte.weight
assert torch.equal(torch.quantize(again).lm_head.weight_int8, model.lm_head.weight_int8)

model.save_pretrained("int8", state_dict=model.state_dict())
with pytest.raises(RuntimeError, match="mismatched_sizes"):
    type(model).from_pretrained("int8")
with pytest.raises(SystemExit, match="did not load from int8"):
    run_command(["export", "int8"])

type(model)(config).save_pretrained("part", state_dict={"other": torch.ones(1)})
with pytest.raises(SystemExit, match="did not load from part"):
    run_command(["export", "part"])
"""
MODEL = """
import torch

def build():
    return torch.nn.Linear(3, 2), (torch.ones(1, 3),), ({0: torch.export.Dim("batch")},)
"""


def opweave(folder, *arguments):
    command = [sys.executable, "-m", "opweave", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_decoder_generates_the_same_tokens_with_its_cache(tmp_path):
    result = opweave(tmp_path, "run", "-c", DECODER)
    assert result.returncode == 0, result.stderr
    assert "past_key_values.*.key" in result.stdout and "Largest error" in result.stdout


def test_weights_that_did_not_load_are_never_taken_for_the_model(tmp_path):
    result = opweave(tmp_path, "run", "-c", QUANTIZED)
    assert result.returncode == 0, result.stderr
    assert not (tmp_path / "model.onnx").exists()


def test_a_callable_supplies_the_model(tmp_path):
    (tmp_path / "mine.py").write_text(MODEL)
    result = opweave(tmp_path, "export", "mine:build", "-o", "[b].onnx")
    assert "[batch, 2]" in result.stdout and "Wrote [b].onnx" in result.stdout, result.stderr
    assert onnxruntime.InferenceSession(tmp_path / "[b].onnx").get_inputs()[0].shape == ["batch", 3]
    (tmp_path / "mine.py").rename(tmp_path / "my model.py")
    assert opweave(tmp_path, "export", "./my model.py:build").returncode == 0
    assert "neither" in opweave(tmp_path, "export", "./mine.py:build").stderr
    (tmp_path / "mine.py").touch()
    result = opweave(tmp_path, "export", "mine:other")
    assert (result.returncode, result.stderr) == (
        1,
        "opweave export: mine has no function 'other'\n",
    )
