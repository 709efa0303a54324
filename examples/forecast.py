"""Forecast a time series with a bare memory layer, beside a GRU of about its size.

Each series repeats a random pattern of its own, with noise, so nothing can be learned of it before it is read.
"""

import argparse

import torch
from torch import nn

from nestling import memory

WIDTH, LENGTH, NOISE = 32, 160, 0.1
RATES = (0.003, 0.01, 0.03)


def series(count):
    """[count,LENGTH+1,1], with periods from 12 to 40."""
    periods = torch.randint(12, 41, (count, 1))
    values = torch.randn(count, 40).gather(1, torch.arange(LENGTH + 1) % periods)
    return (values + NOISE * torch.randn_like(values))[..., None]


class Forecaster(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.embed, self.head = nn.Linear(1, WIDTH), nn.Linear(WIDTH, 1)
        self.layer = nn.GRU(WIDTH, WIDTH, batch_first=True) if name == "gru" else memory.create(name, WIDTH, heads=1)

    def forward(self, values):
        features = torch.sin(3 * self.embed(values))  # Far values then give unlike keys.
        y, _ = self.layer(features)  # Both return their state too.
        return self.head(y)


def error(model, values, first=0):
    return (model(values[:, :-1]) - values[:, 1:])[:, first:].square().mean()


def trained(name, rate, steps):
    torch.manual_seed(0)
    model = Forecaster(name)
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        error(model, series(16)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.requires_grad_(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", default="gated_delta", choices=memory.names())
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    torch.manual_seed(1)
    valid, test, half = series(256), series(256), LENGTH // 2
    print(f"Squared error over each series' second half. Predicting zero gives {test[:, half:].square().mean():.3f}.")
    for name in (arguments.memory, "gru"):
        model = min((trained(name, rate, arguments.steps) for rate in RATES), key=lambda one: error(one, valid, half))
        size = sum(weight.numel() for weight in model.parameters())
        print(f"{name}: {error(model, test, half):.3f} with {size:,} parameters")


if __name__ == "__main__":
    main()
