"""Every task's answers, worked out again from its inputs by a plain reader."""

import re
from itertools import permutations

import numpy as np
import pytest

from nestling.errors import InputError
from nestling.lab.probes import TASKS, create_task

MASK = 63


def rows(name, count=40, gap=None, test=None, **settings):
    task = create_task(name, **settings)
    random = np.random.default_rng(0)
    examples = task.tests(random, count)[test] if test else task.sample(random, count, gap)
    return list(zip(examples.inputs.tolist(), examples.targets.tolist(), strict=True))


def answers(targets):
    return {at: target for at, target in enumerate(targets) if target >= 0}


@pytest.mark.parametrize("name", TASKS)
def test_a_task_is_seeded_and_stays_within_its_shape(name):
    task = create_task(name)
    first, second = (task.sample(np.random.default_rng(1), 8) for _ in range(2))
    assert all(map(np.array_equal, first, second))
    assert first.inputs.shape == first.targets.shape
    assert first.inputs.shape[1] <= task.shape[1]
    assert 0 <= first.inputs.min() <= max(first.inputs.max(), first.targets.max() + task.masked) < task.shape[0]
    assert (first.targets >= 0).any(1).all()
    assert all(0 <= floor <= 0.51 for floor in task.floors().values())


@pytest.mark.parametrize(
    ("task", "floors"),
    [
        (create_task("mqar", pairs=8), ["0.020", "0.125", "0.143", "0.18"]),
        (create_task("mqar", pairs=16), ["0.024", "0.0625", "0.085", "0.14"]),
        (create_task("mqar", pairs=32), ["0.038", "0.031", "0.069", "0.12"]),
        (create_task("haystack"), ["0.0185", "0.25", "0.264", "0.28"]),
        *(
            (create_task("s5", depth=n), ["0.008", x])
            for n, x in ((2, "0.504"), (4, "0.256"), (8, "0.132"), (16, "0.070"))
        ),
    ],
    ids=str,
)
def test_the_floors_are_the_published_ones(task, floors):
    for found, printed in zip(task.floors().values(), floors, strict=True):
        assert abs(found - float(printed)) <= 0.5001 * 10 ** (2 - len(printed))


@pytest.mark.parametrize(("name", "values"), [("haystack", 57), ("zoology", 4096)])
def test_the_floor_of_a_single_pair_is_a_blind_guess(name, values):
    assert max(create_task(name, pairs=1).floors().values()) == 1 / values


@pytest.mark.parametrize("shuffled", [False, True])
def test_mqar_asks_one_key_of_its_table(shuffled):
    examples = rows("mqar", pairs=8, shuffled=shuffled)
    for inputs, targets in examples:
        assert (len(inputs), inputs[17], sorted(inputs[:16:2])) == (24, MASK, list(range(5, 13)))
        assert answers(targets) == {17: inputs[inputs.index(inputs[16]) + 1]}
        assert min(inputs[1:16:2]) >= 13
    assert (len({tuple(inputs[:16:2]) for inputs, _ in examples}) > 1) == shuffled


@pytest.mark.parametrize("gap", [0, 7, None])
@pytest.mark.parametrize("name", ["haystack", "collision", "overwrite"])
def test_the_table_slides_with_the_gap_and_the_right_binding_answers(name, gap):
    for inputs, targets in rows(name, gap=gap, queries=4):
        size = 48 if gap is None else gap
        keys = [at for at in range(56) if inputs[at] < 9]
        assert keys == list(range(48 - size, 56 - size if name == "haystack" else 55, 2))
        assert sorted(inputs[56::2]) == [5, 6, 7, 8]
        bound = {inputs[at]: inputs[at + 1] for at in (keys if name == "overwrite" else reversed(keys))}
        assert answers(targets) == {at + 1: bound[inputs[at]] for at in range(56, 64, 2)}


def test_rebinding_moves_the_values_and_keeps_the_targets():
    for (plain, targets), (moved, kept) in zip(
        *(rows("haystack", test=t) for t in ("accuracy", "rebound")), strict=True
    ):
        assert (moved[1:8:2], moved[8:], kept) == (plain[3:8:2] + plain[1:2], plain[8:], targets)


def test_s5_composes_on_the_right():
    group = list(permutations(range(5)))
    for inputs, targets in rows("s5"):
        product = group[0]
        for at in range(0, 8, 2):
            product = tuple(product[x] for x in group[inputs[at]])
            assert (inputs[at + 1], group[targets[at + 1]]) == (120, product)


def test_zoology_asks_every_key_once_and_mostly_soon():
    places = []
    for inputs, targets in rows("zoology", 200):
        table = dict(zip(inputs[:8:2], inputs[1:8:2], strict=True))
        assert {inputs[at]: value for at, value in answers(targets).items()} == table
        assert max(table) < 4096 <= min(table.values())
        places += answers(targets)
    assert places.count(8) > 5 * places.count(62) > 0


def next_symbols(word, prefix):
    return 0 if prefix[-1] == "0" else int((word + "3")[len(prefix)])


def open_kinds(word, prefix):
    depths = [prefix.count(opener) - prefix.count(closer) for opener, closer in ("02", "13")]
    assert min(depths) >= 0
    return (depths[0] > 0) + 2 * (depths[1] > 0)


LANGUAGES = {
    "parity": (lambda word: word.count("1") % 2 == 0, lambda word, prefix: prefix.count("1") % 2 == 0, 1),
    "aa": (lambda word: re.fullmatch("(00)+", word), lambda word, prefix: len(prefix) % 2 == 0, 1),
    "abab": (lambda word: re.fullmatch("(0101)+", word), lambda word, prefix: len(prefix) % 4 == 0, 1),
    "anbn": (lambda word: word == "".join(x * (len(word) // 2) for x in "01"), next_symbols, 2),
    "anbncn": (lambda word: word == "".join(x * (len(word) // 3) for x in "012"), next_symbols, 3),
    "shuffle2": (lambda word: open_kinds(word, word) == 0, open_kinds, 1),
}


@pytest.mark.parametrize(("test", "sizes"), [("accuracy", range(2, 51)), ("longer", range(51, 101))])
@pytest.mark.parametrize("name", LANGUAGES)
def test_a_language_gives_members_with_a_label_for_every_prefix(name, test, sizes):
    is_member, label, runs = LANGUAGES[name]
    for inputs, targets in rows(name, test=test):
        word = "".join(map(str, inputs[: len(answers(targets))]))
        assert is_member(word)
        assert len(word) // runs in sizes
        assert targets[: len(word)] == [label(word, word[: at + 1]) for at in range(len(word))]


@pytest.mark.parametrize("name", ["mad_recall", "mad_noisy_recall"])
def test_mad_recall_scores_just_the_keys_seen_before(name):
    for inputs, targets in rows(name, test="accuracy"):
        keys = [at for at in range(0, 127, 2) if inputs[at] < 8]
        expected = {at: inputs[first + 1] for at in keys if (first := inputs.index(inputs[at])) < at}
        assert answers(targets) == expected
        assert 126 in expected
        assert (len(keys) < 64) == (name == "mad_noisy_recall")


def test_mad_fuzzy_recall_repeats_whole_spans():
    for (inputs, following), (_, targets) in zip(
        *(rows("mad_fuzzy_recall", test=t) for t in (None, "accuracy")), strict=True
    ):
        text = "".join(f"{token:x}" for token in inputs + following[-1:])
        bound = {}
        expected = {}
        for pair in re.finditer("([0-6]{1,3})([7-9a-d]{1,3})", text):
            if pair[1] in bound:
                expected |= {at - 1: int(digit, 16) for at, digit in enumerate(bound[pair[1]], pair.start(2))}
            bound[pair[1]] = pair[2]
        assert answers(targets) == expected
        assert 126 in expected


def test_mad_copying_compression_and_memorisation():
    for inputs, targets in rows("mad_selective_copy"):
        assert list(answers(targets).values()) == [token for token in inputs if token < 14] == targets[240:]
    assert all(targets[:-1] == inputs[:-1] and inputs[-1] == 15 for inputs, targets in rows("mad_compression"))
    pairs = {
        pair for inputs, targets in rows("mad_memorisation") for pair in zip(inputs[::2], targets[1::2], strict=True)
    }
    assert len(dict(pairs)) == len(pairs) > 100


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("mqar", {"pairs": 57}, "pairs must be from 1 to 56"),
        ("haystack", {"length": 9}, "length must be from 10"),
        ("collision", {"pairs": 2}, "queries must be from 1 to 2"),
        ("zoology", {"pairs": 17}, "length must be from 68"),
        ("mqar", {"length": 99}, "no setting 'length'"),
        ("needle", {}, "unknown task"),
    ],
)
def test_an_impossible_task_is_refused(name, settings, message):
    with pytest.raises(InputError, match=message):
        create_task(name, **settings)
