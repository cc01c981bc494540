"""Train a convolutional network to tell discs, squares and crosses apart in noisy pictures.

    opweave run examples/classify_shapes.py [EPOCHS] [--compile]

It is an ordinary PyTorch program, and PyTorch prints the same losses but for rounding.
"""

import argparse

import torch
from rich.progress import track
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

SIDE = 24


def draw_shapes(count):
    labels, radius = torch.randint(3, (count,)), 4 + 3 * torch.rand(count, 1, 1)
    row, column = 8 + 8 * torch.rand(2, count, 1, 1)
    y, x = (torch.arange(SIDE)[:, None] - row).abs(), (torch.arange(SIDE) - column).abs()
    square = torch.maximum(x, y) < radius
    shapes = torch.stack([x.hypot(y) < radius, square, square & (torch.minimum(x, y) < 1.5)])
    pictures = shapes[labels, torch.arange(count)] + 0.3 * torch.randn(count, SIDE, SIDE)
    return TensorDataset(pictures[:, None], labels)


def stage(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def make_network():
    features = [stage(1, 16), stage(16, 32), stage(32, 32)]
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3))


def main(epochs=4, compiles=False):
    torch.manual_seed(0)
    training, held_out = random_split(draw_shapes(2000), [0.8, 0.2])
    loader = DataLoader(training, batch_size=32, shuffle=True)
    model = make_network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    @torch.compile(disable=not compiles)
    def loss_of(pictures, labels):
        return F.cross_entropy(model(pictures), labels)

    for epoch in range(1, epochs + 1):
        model.train()
        total = 0.0
        for pictures, labels in track(loader, f"Epoch {epoch}", transient=True):
            loss = loss_of(pictures, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        schedule.step()
        pictures, labels = held_out[:]
        with torch.no_grad():
            accuracy = (model.eval()(pictures).argmax(1) == labels).float().mean()
        print(f"epoch {epoch}: loss {total / len(loader):.4f}, held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("epochs", nargs="?", type=int, default=4)
    parser.add_argument("--compile", action="store_true", help="compile the model and the loss")
    arguments = parser.parse_args()
    main(arguments.epochs, arguments.compile)
