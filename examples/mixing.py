"""Does `nestling theory mix` find the right mix? Judge its advice on fresh data from synthetic sources.

Pairs of sources are drawn at random until there are five in which an even mix is at least 5% worse than one that
leans to the first source, and five that lean to the second.
"""

import argparse
from itertools import count
from random import Random

import numpy as np

from nestling.theory import Setting, Source, World
from nestling.theory.activations import ACTIVATIONS
from nestling.theory.mixing import Labelled, advise
from nestling.theory.mixing.advice import candidate_mixes, mixing_setting
from nestling.theory.mixing.pools import standardised
from nestling.theory.mixing.trials import Trials

MIXES, LEAST_GAP = candidate_mixes(2), 0.05
EVEN = MIXES.index((0.5, 0.5))
ROWS_IN_A_TASK, GIVEN_ROWS, FRESH_ROWS = 50, 6000, 30_000


def draw_pair(seed: int) -> list[Setting]:
    """Each source has one task, or many around a spike; and its own target, label size, noise and input spike."""
    random = Random(seed)
    dim = random.choice((12, 16, 24))

    def draw() -> Setting:
        target, size = ACTIVATIONS[random.choice(("relu", "tanh", "abs", "identity"))], random.choice((0.5, 1))
        source = Source(
            task_spike=dim**2,
            input_spike=random.choice((0, dim**0.5)),
            noise=random.choice((0.01, 0.1, 0.3)),
            target=lambda u: size * target(u),
        )
        return Setting.b(dim, sources=[source], tasks=random.choice((1, None)), context=ROWS_IN_A_TASK - 1)

    return [draw(), draw()]


def rows(setting: Setting, seed: int, number: int, size: int, part: str) -> Labelled:
    """The parts "train" and "first" are independent samples of one source."""
    inputs, labels, _ = World(setting.changed(contexts=size // ROWS_IN_A_TASK), seed, number).prompts(part)
    tasks = None if setting.tasks else np.arange(labels.size) // ROWS_IN_A_TASK
    return Labelled(f"source {number}", inputs.reshape(labels.size, -1), labels.ravel(), tasks)


def true_errors(pair: list[Setting], seed: int, mixes: list[tuple[float, ...]], splits: int) -> np.ndarray:
    fresh = standardised([rows(x, seed, number, FRESH_ROWS, "first") for number, x in enumerate(pair)], 32)
    trials = Trials(fresh, np.full(2, 0.5), splits, seed=splits, tunes=True, progress=lambda *_: None)
    return trials.mlp([mixing_setting(fresh).changed(weights=mix) for mix in mixes], "")[0].mean((0, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5, help="in each direction")
    parser.add_argument("--first-seed", type=int, default=200)
    options, recovered = parser.parse_args(), {False: [], True: []}
    for seed in count(options.first_seed):
        pair = draw_pair(seed)
        low, even, high = true_errors(pair, seed, [MIXES[2], MIXES[EVEN], MIXES[-3]], 2)  # a quick first look
        if even < (1 + LEAST_GAP) * min(low, high) or len(recovered[high < low]) == options.pairs:
            continue
        errors = true_errors(pair, seed, MIXES, 8)
        if (gap := errors[EVEN] - errors.min()) < LEAST_GAP * errors.min():
            continue
        advice = advise([rows(x, seed, number, GIVEN_ROWS, "train") for number, x in enumerate(pair)], try_sizes=False)
        chosen = MIXES.index(advice.recommended) if advice.recommended else EVEN
        recovered[high < low].append(share := (errors[EVEN] - errors[chosen]) / gap)
        print(
            f"pair {seed}: the best share is {MIXES[errors.argmin()][1]:.0%}, and even is {gap / errors.min():.1%} "
            f"worse. The advice is {MIXES[chosen][1]:.0%} ({advice.verdict}), which recovers {share:.0%}.",
            flush=True,
        )
        if min(map(len, recovered.values())) == options.pairs:
            break
    print(f"On average the advice recovers {np.mean(recovered[False] + recovered[True]):.1%} of the gap.")
    twins = [rows(pair[0], seed, 0, GIVEN_ROWS, part) for part in ("train", "first")]
    print(f"Two samples of one source: {advise(twins, try_sizes=False).message}")


if __name__ == "__main__":
    main()
