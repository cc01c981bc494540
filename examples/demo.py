"""Ordinary PyTorch and transformers code. Run it with `opweave run examples/demo.py`."""

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, logging

QUESTION = "How do I keep bread fresh?"
SENTENCES = [
    "The train to Lisbon leaves at noon.",
    "Wrap the loaf in cloth and store it somewhere cool.",
    "Sourdough needs a long, slow rise.",
    "Our cat sleeps on the radiator.",
]
PROMPT = "The lighthouse keeper"


def embed(texts, name="sentence-transformers/all-MiniLM-L6-v2"):
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    tokens = AutoModel.from_pretrained(name)(**batch).last_hidden_state
    return F.normalize((tokens * batch["attention_mask"].unsqueeze(-1)).sum(1))


def complete(prompt, name="distilbert/distilgpt2"):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name)
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=30, do_sample=False, no_repeat_ngram_size=2)
    return tokenizer.decode(ids[0], skip_special_tokens=True)


@torch.no_grad()
def main():
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    print(f"torch {torch.__version__}\n\n{QUESTION}")
    vectors = embed([QUESTION, *SENTENCES])
    scores, order = (vectors[1:] @ vectors[0]).sort(descending=True)
    for score, index in zip(scores.tolist(), order.tolist(), strict=True):
        print(f"  {score:6.3f}  {SENTENCES[index]}")
    print(f"\n{complete(PROMPT)}")


if __name__ == "__main__":
    main()
