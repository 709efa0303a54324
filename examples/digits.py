"""M3 against AdamW and Muon on a small ViT and scikit-learn's digits: Figure 11 of Nested Learning, in miniature."""

import argparse
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from nestling.report.tables import with_interval
from nestling.stats import t_interval
from nestling.training import Loop, LoopSettings, Run, sweep

OPTIMIZERS, RATES = ("adamw", "muon", "m3"), (0.001, 0.003, 0.01, 0.03)
WIDTH, BATCH = 32, 64


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.positions = nn.Conv2d(1, WIDTH, 2, stride=2), nn.Embedding(16, WIDTH)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, **options) for _ in range(2)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 10)

    def get_output_embeddings(self):
        """This keeps the head out of the matrices that Muon and M3 orthogonalise."""
        return self.head

    def forward(self, images):
        return self.head(self.norm(self.blocks(self.patches(images).flatten(2).mT + self.positions.weight)).mean(1))


class Digits:
    """A job for `Loop`, with 60% of the images to train on, and 20% each to choose the rate and to test."""

    def __init__(self):
        digits = load_digits()
        self.images, self.labels = torch.tensor(digits.images).float()[:, None] / 8 - 1, torch.tensor(digits.target)
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(0))
        self.splits = dict(zip(("train", "valid", "test"), order.tensor_split([1078, 1437]), strict=True))

    def loss(self, model, step, part):
        rows = self.splits["train"][torch.randint(len(self.splits["train"]), (BATCH,))]
        return F.cross_entropy(model(self.images[rows]), self.labels[rows]), BATCH

    def validate(self, model):
        return {
            name: float(F.cross_entropy(model(self.images[rows]), self.labels[rows]))
            for name, rows in self.splits.items()
        }

    def release(self, part):
        pass

    def state_dict(self):
        return {}

    def load_state_dict(self, tensors):
        pass


def fit(settings, folder, progress):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(settings["seed"])
    loop = Loop(ViT(), Digits(), LoopSettings(**settings), folder / "state.safetensors", folder / "log.jsonl")
    return loop.run(progress).scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()

    def results(optimizer, rates, seeds):
        common = {"optimizer": optimizer, "steps": arguments.steps, "precision": "float32"}
        runs = [Run(optimizer, common | {"lr": rate, "seed": seed}) for rate in rates for seed in seeds]
        return sweep(fit, runs, arguments.out)

    losses = {}
    for name in OPTIMIZERS:
        _, rate = min(zip((found["valid"] for found in results(name, RATES, [0])), RATES, strict=True))
        losses[name] = [found["test"] for found in results(name, [rate], range(arguments.seeds))]
        gaps = [ours - adamw for ours, adamw in zip(losses[name], losses["adamw"], strict=True)]
        gap = with_interval(fmean(gaps), t_interval(gaps), "+.3f")
        print(f"{name}: rate {rate}, test loss {fmean(losses[name]):.3f}, against AdamW {gap}")


if __name__ == "__main__":
    main()
