"""Train a small character-level GPT to do sums, on text that it makes up.

    opweave run examples/char_gpt.py [STEPS] [--compile]

It is an ordinary PyTorch program, and PyTorch prints the same losses but for rounding.
"""

import argparse

import torch
from rich.progress import track
from torch import nn
from torch.nn import functional as F

ALPHABET = "0123456789+= "
CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 32, 64, 4, 2, 32


def encode(text):
    return torch.tensor([ALPHABET.index(character) for character in text])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heard = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(heard.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters = nn.Embedding(len(ALPHABET), WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(ALPHABET)))

    def forward(self, ids):
        x = self.characters(ids) + self.positions(torch.arange(ids.shape[1]))
        return self.head(self.blocks(x))

    @torch.no_grad()
    def complete(self, text, count):
        for _ in range(count):
            text += ALPHABET[self(encode(text)[None])[0, -1].argmax()]
        return text


def main(steps=600, compiles=False):
    torch.manual_seed(0)
    text = encode("".join(f"{a}+{b}={a + b:02} " for a, b in torch.randint(10, (5000, 2)).tolist()))
    windows = text.unfold(0, CONTEXT + 1, len("1+2=03 "))
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps)

    @torch.compile(disable=not compiles)
    def loss_of(batch):
        return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    for step in track(range(1, steps + 1), "Training", transient=True):
        loss = loss_of(windows[torch.randint(len(windows), (BATCH,))])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step == 1 or step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    print(*(model.complete(question, 2) for question in ("2+2=", "7+8=", "9+3=")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("steps", nargs="?", type=int, default=600)
    parser.add_argument("--compile", action="store_true", help="compile the model and the loss")
    arguments = parser.parse_args()
    main(arguments.steps, arguments.compile)
