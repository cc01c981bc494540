"""Serve MiniLM's sentence embeddings over HTTP, from workers that share one copy of the weights.

    pip install 'opweave[serve]'
    OMP_NUM_THREADS=1 opweave run -m gunicorn --preload --workers 2 \\
        --worker-class uvicorn_worker.UvicornWorker examples.serve_embeddings:app
    curl localhost:8000/embed --json '{"texts": ["The soup was cold."]}'

It is an ordinary PyTorch program. `COMPILE=1` compiles the model before the workers are forked,
and `MODEL` names another encoder or its folder.
"""

import gc
import os
from typing import Annotated

import torch
from fastapi import FastAPI
from pydantic import BaseModel, Field
from transformers import AutoModel, AutoTokenizer

MODEL = os.environ.get("MODEL", "sentence-transformers/all-MiniLM-L6-v2")
MOST_TOKENS = 256

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModel.from_pretrained(MODEL).eval()


def encode(input_ids, attention_mask):
    states = model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
    return torch.nn.functional.normalize((states * attention_mask[..., None]).sum(1), dim=1)


def tokenize(texts):
    return tokenizer(
        texts, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt"
    )


@torch.inference_mode()
def embeddings(texts):
    tokens = tokenize(texts)
    return encode(tokens["input_ids"], tokens["attention_mask"]).tolist()


class Request(BaseModel):
    texts: list[Annotated[str, Field(max_length=10_000)]] = Field(min_length=1, max_length=32)


class Reply(BaseModel):
    embeddings: list[list[float]]


app = FastAPI()


@app.post("/embed")
def embed(request: Request) -> Reply:
    return Reply(embeddings=embeddings(request.texts))


tokenize(["The first call sets the tokenizer's options, which threads must not do at once."])
if os.environ.get("COMPILE") == "1":
    encode = torch.compile(encode, dynamic=True)
    for words in (2, 8, 32, 128, MOST_TOKENS):
        embeddings(["word " * words, "padded"])
        embeddings(["word " * words])
gc.freeze()  # A collection in a worker would write to every object, and so copy its page.
