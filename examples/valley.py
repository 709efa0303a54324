"""Delta Momentum against plain momentum on the winding valley of Nested Learning's Figure 4.

    f(r, t) = r^2 + k (r - t + a sin(w r))^2,   from (r, t) = (-3.5, 2)

The paper gives no k, a or w, so several are tried. Both optimisers get their best of the same rates and momenta.
"""

import argparse
import math
from itertools import product

import torch

from nestling.optim import DeltaMomentum

VALLEYS = ((1, 0.5, 3), (5, 0.5, 3), (5, 0.8, 6), (20, 0.3, 4))
RATES = tuple(0.001 * 2**power for power in range(9))
MOMENTA = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
GOAL = 1e-4


def steps_needed(valley, erase, rate, momentum, limit):
    """Until f is below `GOAL`, or infinity if that takes more than `limit`."""
    (k, a, w), point = valley, torch.tensor([-3.5, 2.0], dtype=torch.float64)
    optimizer = DeltaMomentum([point], rate, momentum, erase)
    for step in range(limit + 1):
        r, t = point.tolist()
        if abs(r) + abs(t) > 1e6:
            break
        wall = r - t + a * math.sin(w * r)
        if r * r + k * wall * wall < GOAL:
            return step
        point.grad = point.new_tensor([2 * r + 2 * k * wall * (1 + a * w * math.cos(w * r)), -2 * k * wall])
        optimizer.step()
    return math.inf


def fewest_steps(valley, erase, momenta, limit):
    best = math.inf
    for rate, momentum in product(reversed(RATES), momenta):
        best = min(best, steps_needed(valley, erase, rate, momentum, min(best, limit)))
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=int, default=2000, help="the most steps of any one run")
    limit = parser.parse_args().limit
    print("k, a, w: steps of plain and Delta Momentum, both tuned; and with the momentum held at 0.9")
    for valley in VALLEYS:
        tuned, held = ([fewest_steps(valley, erase, m, limit) for erase in (0.0, 0.5)] for m in (MOMENTA, [0.9]))
        print(f"{valley}: {tuned[0]} and {tuned[1]}; {held[0]} and {held[1]}")


if __name__ == "__main__":
    main()
