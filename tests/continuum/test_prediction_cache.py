"""The prediction cache, beyond the contract of every part."""

from collections import Counter
from itertools import pairwise

import pytest
import torch

from nestling import Reader
from nestling.continuum import candidates
from nestling.continuum.counts import SPANS, Counts
from nestling.continuum.gate import Gate, load_gate
from nestling.continuum.prediction_cache import PredictionCache
from nestling.errors import InputError
from nestling.ops.pointwise import softmax_summary
from nestling.reader import inspect
from nestling.training import gate as training
from tests.cli.conftest import cli, model  # noqa: F401
from tests.graft.tiny import tiny_graft
from tests.learning.conftest import base  # noqa: F401
from tests.training.small_run import TEXT

SETTINGS = {"window": 8, "levels": (), "prediction_cache": 256}


@pytest.fixture
def graft():
    return tiny_graft(memory=None, **SETTINGS)


@torch.no_grad()
def losses(network, state, ids, frozen=False):
    return network.read(state, ids[None, :-1], "losses", ids[None, 1:], frozen=frozen)[0]


def test_n_gram_counts_equal_a_plain_count():
    tokens = torch.randint(4, (304,))
    contexts = candidates.context_hashes(tokens)
    ages = torch.ones(280).long()
    entries = candidates.Entries(torch.randn(280, 8), contexts[:280], tokens[5:285], -torch.rand(280), ages, 0, 8)
    logits = torch.randn(1, 4)
    no_counts = Counts(torch.zeros(SPANS, 4), torch.ones(SPANS, 4), torch.zeros(4), 512, None)
    prediction = candidates.Prediction(logits, softmax_summary(logits), no_counts, torch.zeros(4))
    found = candidates.find_candidates(entries, torch.randn(1, 8), contexts[-1:], prediction)
    text = tokens.tolist()
    for column, order in enumerate(candidates.ORDERS, 16):
        counts = Counter(text[end] for end in range(5, 285) if text[end - order : end] == text[-order:])
        assert found.features[:, column].expm1().round().tolist() == [counts[token] for token in found.tokens.tolist()]


def test_the_pairs_of_equal_tokens_are_those_of_a_full_comparison():
    queries = torch.randint(30, (40,))
    keys = torch.randint(5, 25, (300,))
    found = torch.stack(candidates._equal_pairs(queries, keys), 1)
    assert torch.equal(found, (queries[:, None] == keys).nonzero())


def test_a_passage_that_left_the_window_is_predicted_when_it_returns(graft):
    passage = torch.randperm(graft.config.vocab_size)[:40]
    ids = passage.repeat(5)
    plain = graft.variant(prediction_cache=0)
    with_cache, without = (losses(network, network.new_cache(), ids) for network in (graft, plain))
    assert torch.allclose(with_cache[:64], without[:64])
    assert with_cache[-60:].mean() < 0.5 * without[-60:].mean()


def test_the_cache_is_silent_while_attention_sees_all_of_its_entries(graft):
    ids = torch.randperm(graft.config.vocab_size)[:40].repeat(5)
    networks = [graft.variant(window=128, prediction_cache=size) for size in (256, 0)]
    with_cache, without = (losses(network, network.new_cache(), ids) for network in networks)
    assert torch.allclose(with_cache[:128], without[:128])
    assert with_cache[128:].mean() < without[128:].mean()


def test_training_sees_the_losses_that_reading_gives(graft):
    ids = torch.randint(12, (200,))
    gate = load_gate(None, torch.device("cpu"))
    pieces = training.record(graft, gate, training.read_text(graft, ids), training.make_piece)
    recorded = torch.cat([training.piece_losses(gate, piece) for piece in pieces])
    assert torch.allclose(recorded, losses(graft, graft.new_cache(), ids)[64:], atol=1e-4)


def test_entries_and_counts_are_those_of_the_text_wherever_it_is_cut(graft):
    ids = torch.randint(30, (130,))
    state = graft.new_cache()
    for start, end in pairwise((0, 1, 40, 64, 65, 127, 129)):
        losses(graft, state, ids[start : end + 1])
    plain = graft.variant(prediction_cache=0)
    stored = {name: tensor[0] for name, tensor in state.prediction_cache.state.items()}
    assert torch.allclose(stored["follower_logs"][:128], -losses(plain, plain.new_cache(), ids)[:128], atol=1e-4)
    first, second = (block.bincount(minlength=graft.config.vocab_size) for block in (ids[1:65], ids[65:129]))
    assert torch.allclose(stored["seen"][0], (1 - 64 / 512) * first + second)
    assert torch.equal(stored["ages"], torch.where(second > 0, 64.0, 128.0 * (first > 0)))


def test_a_repeated_token_is_not_stored_and_a_frozen_cache_stores_nothing(graft):
    state = graft.new_cache()
    losses(graft, state, torch.full((200,), 7))
    assert state.prediction_cache.describe() == {"entries": 0}
    losses(graft, state, torch.randint(30, (200,)))
    before = state.prediction_cache.state
    losses(graft, state, torch.randint(30, (200,)), frozen=True)
    assert before["written"] > 0
    assert all(torch.equal(state.prediction_cache.state[name], before[name]) for name in ("keys", "seen", "written"))


def test_noise_is_not_stored():
    config = {"prediction_cache": 512, "hidden_size": 8, "vocab_size": 20_000, "backend": "auto"}
    network = type("Network", (), {"config": type("Config", (), config), "device": "cpu"})
    logits = torch.zeros(300, 20_000).index_fill(1, torch.arange(100), 10.0)  # It expects the first hundred tokens.
    for highest, entries in ((100, 256), (20_000, 0)):
        cache = PredictionCache.empty(network, 1)
        state = cache.read_blocks(
            network, Gate(), logits, torch.randn(300, 8), torch.randint(highest, (300,)), False, None
        )
        assert state["written"] == entries


@pytest.mark.parametrize("kind", ["base", "model"])
def test_a_memory_file_keeps_its_cache_and_goes_on_exactly(kind, request, tmp_path):
    folder = request.getfixturevalue(kind)
    reader = Reader(folder, settings=SETTINGS if kind == "base" else {"prediction_cache": 256})
    reader.read(TEXT, max_tokens=300)
    reader.save(tmp_path / "m")
    assert inspect(tmp_path / "m")["summaries"]["prediction_cache"] == {"entries": 256}
    later = Reader(folder, tmp_path / "m")
    assert later.generate("The", 70) == reader.generate("The", 70)
    assert later.read(TEXT[:500]).loss == reader.read(TEXT[:500]).loss
    with pytest.raises(InputError, match="prediction_cache is 256, not 64"):
        Reader(folder, tmp_path / "m", settings={"prediction_cache": 64})


def test_a_prompt_is_written_as_a_text_that_is_read(base):  # noqa: F811
    prompted, reading = (Reader(base, settings=SETTINGS, precision="float32") for _ in range(2))
    reading.read(TEXT[:600])
    assert prompted.generate(TEXT[:600], 9) == reading.generate("", 9)


def test_a_trained_gate_can_be_used(cli, base):  # noqa: F811
    flags = ["--window=8", "--levels=none", "--set=prediction_cache=64"]
    result = cli(
        "train-gate", base, "text.txt", "--out=gate.json", "--tokens=600", "--steps=40", *flags, "--json"
    ).json()
    assert result["gated_perplexity"] < result["reweighted_perplexity"]
    read = ["read", base, "text.txt", "--max-tokens=200", *flags, "--json"]
    assert cli(*read, "--set=prediction_gate=gate.json").json()["perplexity"] != cli(*read).json()["perplexity"]
    assert "is not a file" in cli(*read, "--set=prediction_gate=absent.json").refusal()
    assert "power of two" in cli(*read, "--set=prediction_cache=100").refusal()
