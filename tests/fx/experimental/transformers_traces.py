"""Traces tiny models of transformers at one size, and prints their errors at others."""

import json

import torch
import transformers as hf
from torch.fx.experimental.proxy_tensor import make_fx

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "bert": hf.BertModel(hf.BertConfig(**SIZES, intermediate_size=24)),
    "gpt2": hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, **TOKENS)),
}


def batch(rows, length):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, length // 2 + 1 :] = 0
    return torch.randint(50, (rows, length)), mask


def observe(model):
    def run(ids, mask):
        return model(input_ids=ids, attention_mask=mask)[0]

    early = make_fx(run, tracing_mode="symbolic", pre_dispatch=True)(*batch(1, 5))
    late = make_fx(torch.func.functionalize(early), tracing_mode="symbolic")(*batch(1, 5))
    fixed = [value for g in (early, late) for value in g.shape_env.replacements.values()]
    inputs = [batch(3, 11), batch(2, 2)]
    return {
        "fixed": [value for value in fixed if isinstance(value, int)],
        "errors": [(g(*x) - run(*x)).abs().max().item() for g in (early, late) for x in inputs],
    }


torch.manual_seed(0)
print(json.dumps({name: observe(model.eval()) for name, model in MODELS.items()}))
