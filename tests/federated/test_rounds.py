"""The two apps, called in one process."""

import json

import numpy as np
import pytest
import torch
from flwr.app import Array
from safetensors.torch import load_file

import nestling
from nestling.errors import InputError, RunFailed
from nestling.federated import Privacy, direct, federate_directly, page
from nestling.federated.client_app import SiteApp
from nestling.federated.local_training import LocalTrainer
from nestling.federated.plan import starting_plan
from nestling.federated.site import Site
from tests.federated.conftest import GRAFT, PLAN, SECRET, sent_updates, shared_weights, weighted_mean
from tests.graft.tiny import save_pretrained


@pytest.fixture
def run(base, clients, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "svg_lines", lambda *_, **__: "")  # Plots are slow, and test_commands has one.

    def federate(name="out", graft=None, sites=clients, **settings):
        options = {"alone": False, **PLAN, **settings}
        return federate_directly(base, sites, out=tmp_path / name, graft=GRAFT | (graft or {}), **options)

    return federate


@pytest.fixture
def tamper(monkeypatch):
    """`tamper(change)` calls change(site's name, request, reply) on every reply to a train message."""

    def install(change):
        honest = SiteApp._train

        def train(self, message, context):
            reply = honest(self, message, context)
            change(self.site.path.name, message, reply)
            return reply

        monkeypatch.setattr(SiteApp, "_train", train)

    return install


def test_the_result_is_the_weighted_mean_whatever_the_order_of_replies(run, clients, tmp_path, monkeypatch):
    federation, _ = run()
    updates, counts = sent_updates(tmp_path / "out", 2)
    result = shared_weights(tmp_path / "out")
    assert federation.rounds == 2 and len(set(counts.values())) == 3
    assert np.abs(result - weighted_mean(updates, counts)).max() < 1e-6
    assert np.abs(result - np.mean(list(updates.values()), 0)).max() > 1e-4

    pull = direct.DirectGrid.pull_messages
    monkeypatch.setattr(direct.DirectGrid, "pull_messages", lambda self, names: pull(self, names)[::-1])
    run("reversed", sites=clients[::-1])
    assert np.array_equal(result, shared_weights(tmp_path / "reversed"))


@pytest.mark.slow
def test_training_lowers_every_sites_loss_and_gives_ordinary_grafts(run, tmp_path):
    _, results = run(steps=8, alone=True)
    for name, result in results.items():
        assert result.federated.loss < result.start.loss and result.alone.loss < result.start.loss
        assert result.alone != result.federated
        assert np.array_equal(shared_weights(tmp_path / "out" / "sites" / name), shared_weights(tmp_path / "out"))
    reader = nestling.Reader(tmp_path / "out")
    assert list(reader.model.config.levels) == [8, 16] and reader.read("Some text to read. " * 4).tokens > 16


@pytest.mark.slow
@pytest.mark.parametrize("share", ["all", "gates"])
def test_messages_hold_the_shared_parameters_and_nothing_private(run, tmp_path, monkeypatch, share):
    seen = []
    push = direct.DirectGrid.push_messages

    def listen(self, messages):
        names = push(self, messages)
        seen.extend(zip(messages, (self._replies[name] for name in names), strict=True))
        for _, reply in seen[-len(names) :]:
            assert set(reply.content["config"]) == {"base"} and set(reply.content["arrays"]) <= {"shared"}
            assert all(isinstance(value, int | float) for value in reply.content["metrics"].values())
        return names

    monkeypatch.setattr(direct.DirectGrid, "push_messages", listen)
    federation, results = run(share=share, graft={"memory_heads": 4})
    model = nestling.load(tmp_path / "out")
    trained = {name: x.numel() for name, x in model.named_parameters() if name in model.own_weights()}
    count = sum(size for name, size in trained.items() if share == "all" or "lora" not in name)
    assert federation.shared_parameters == count
    for one in federation.exchanges:
        assert 1 <= one.bytes_up / (4 * count) < 1.05 if one.message == "train" else one.bytes_up < 2000
    assert federation.bytes_sent == sum(result.bytes_sent for result in results.values())
    for request, _ in seen:
        assert set(request.content["arrays"]) <= {"shared", *model.own_weights()}
        assert SECRET not in json.dumps(dict(request.content["config"]))

    own = [load_file(tmp_path / "out" / "sites" / name / "graft.safetensors") for name in ("north", "east")]
    differing = {name for name in own[0] if not torch.equal(own[0][name], own[1][name])}
    assert differing == {name for name in trained if "lora" in name and share == "gates"}


def _set_weights(change):
    return lambda reply: reply.content["arrays"].update(shared=Array(change(reply.content["arrays"]["shared"].numpy())))


FAULTS = {
    "NaN": _set_weights(lambda x: x * np.float32("nan")),
    "wrong shape": _set_weights(lambda x: x[:-1]),
    "reach past": _set_weights(lambda x: x + np.float32(1e30)),
    "one array": lambda reply: reply.content["arrays"].clear(),
    "another base model": lambda reply: reply.content["config"].update(base="other"),
    "count of examples": lambda reply: reply.content["metrics"].update({"num-examples": 10**9}),
    "not from 1": lambda reply: reply.content["metrics"].update({"num-examples": -3}),
    "scores are not finite": lambda reply: reply.content["metrics"].update({"train-loss": float("inf")}),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_reply_is_dropped_and_logged(run, tamper, tmp_path, caplog, fault):
    tamper(lambda name, request, reply: name == "east" and FAULTS[fault](reply))
    federation, _ = run(rounds=1, steps=1)
    (dropped,) = [one for one in federation.exchanges if one.dropped]
    assert dropped.site == "east" and fault in dropped.dropped and fault in caplog.text
    updates, counts = sent_updates(tmp_path / "out", 1)
    del updates["east"]
    assert np.abs(shared_weights(tmp_path / "out") - weighted_mean(updates, counts)).max() < 1e-6


@pytest.mark.slow
def test_a_round_below_quorum_keeps_the_last_good_model_and_resumes(run, tmp_path, monkeypatch):
    run("one", rounds=1, share="gates")
    run("unbroken", share="gates")
    honest = Site.train

    def failing(self, round_, received):
        if round_ == 2 and self.path.name != "east":
            raise ValueError(SECRET)
        return honest(self, round_, received)

    with monkeypatch.context() as patch:
        patch.setattr(Site, "train", failing)
        with pytest.raises(RunFailed, match="round 2 got 1 good replies, below the quorum of 2"):
            run(share="gates")
    assert np.array_equal(shared_weights(tmp_path / "out"), shared_weights(tmp_path / "one"))
    assert SECRET not in (tmp_path / "out" / "federation.json").read_text()
    with pytest.raises(InputError, match="add --resume"):
        run(share="gates")
    with pytest.raises(InputError, match=r"--lr was 0\.01"):
        run(resume=True, lr=0.5)
    run(resume=True)
    for folder in ("", "sites/east", "sites/north"):
        assert np.array_equal(*(shared_weights(tmp_path / name / folder) for name in ("out", "unbroken")))


@pytest.mark.slow
def test_a_silent_site_is_not_waited_for_beyond_the_limit(run, monkeypatch):
    pull = direct.DirectGrid.pull_messages

    def lossy(self, names):
        return [x for x in pull(self, names) if x.metadata.message_type != "train" or x.metadata.src_node_id != 2]

    monkeypatch.setattr(direct.DirectGrid, "pull_messages", lossy)
    federation, _ = run(rounds=1, timeout=1)
    assert [one.dropped for one in federation.exchanges if one.dropped] == ["it did not answer within 1 seconds"]


@pytest.mark.slow
def test_a_site_with_a_plain_backbone_joins_again_after_a_drop(run, base, tamper, monkeypatch):
    monkeypatch.setattr(direct, "Site", lambda _, *arguments: Site(nestling.load(base), *arguments))
    tamper(lambda name, request, reply: name == "east" and FAULTS["NaN"](reply))
    _, results = run(rounds=1, steps=1)
    assert "east" in results


def test_a_site_with_another_backbone_cannot_join(run, tmp_path, monkeypatch):
    other = nestling.load(save_pretrained(tmp_path / "other"))
    opened = direct.open_sites

    def open_sites(*arguments, **options):
        sites = opened(*arguments, **options)
        sites["south"].base = other
        return sites

    monkeypatch.setattr(direct, "open_sites", open_sites)
    federation, results = run(rounds=1)
    assert set(results) == {"north", "east"}
    assert {one.dropped for one in federation.exchanges if one.site == "south"} == {
        "it sent no result (it has another base model)"
    }


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["median", "trimmed_mean", "krum", "multikrum", "bulyan"])
def test_robust_strategies_leave_out_a_poisoned_update(run, tamper, clients, tmp_path, strategy):
    tamper(lambda name, request, reply: name == "0" and _set_weights(lambda x: x + 1000)(reply))
    sites = {str(number): clients[number % 3] for number in range({"median": 3, "bulyan": 7}.get(strategy, 5))}
    run(rounds=1, steps=1, sites=sites, strategy=strategy)
    honest = sent_updates(tmp_path / "out", 1)[0]["1"]
    assert np.abs(shared_weights(tmp_path / "out") - honest).max() < 0.1


@pytest.mark.slow
def test_each_baseline_departs_from_fedavg_as_it_should(run, tmp_path):
    def lora(method, folder="", **settings):
        if not (tmp_path / method).exists():
            run(method, method=method, steps=4, **settings)
        return load_file(tmp_path / method / folder / "graft.safetensors")

    def distance(first, second):
        return sum(float((first[name] - second[name]).square().sum()) for name in first) ** 0.5

    plain = lora("fedavg")
    start = load_file(tmp_path / "fedavg" / "checkpoint" / "start.safetensors")
    assert all("lora" in name for name in plain)
    assert distance(lora("fedprox", penalty=100), start) < 0.7 * distance(plain, start)
    assert {name for name, x in lora("ffa_lora").items() if torch.equal(x, start[name])} == {
        name for name in start if "lora_A" in name
    }
    assert 0 < distance(lora("fedssi", penalty=100), start) < distance(plain, start)
    assert np.array_equal(*(sent_updates(tmp_path / name, 1)[0]["east"] for name in ("fedavg", "fedssi")))
    assert distance(lora("fedala", "sites/east"), lora("fedala")) > 0


@pytest.mark.slow
def test_the_server_optimiser_follows_its_formula_across_a_resume(run, tmp_path):
    def mean(round_):
        return weighted_mean(*sent_updates(tmp_path / "out", round_))

    run(rounds=1, steps=1, server_lr=2.0, server_momentum=0.5)
    first = shared_weights(tmp_path / "out")
    start = load_file(tmp_path / "out" / "checkpoint" / "start.safetensors")
    trained = sorted(start.keys() & dict(nestling.load(tmp_path / "out").named_parameters()))
    start = np.concatenate([start[name].numpy().ravel() for name in trained])
    assert np.abs(first - (start + 2 * (mean(1) - start))).max() < 1e-5 < np.abs(first - mean(1)).max()
    run(steps=1, resume=True)
    expected = first + 2 * (mean(2) - first) + 0.5 * (first - start)
    assert np.abs(shared_weights(tmp_path / "out") - expected).max() < 1e-5


@pytest.mark.parametrize(
    ("given", "rounds", "epochs", "momentum"),
    [
        ({"rounds": None}, 20, 0.1, 0.7),
        ({"server_momentum": 0}, 20, 0.1, 0),
        ({"server_lr": 2}, 20, 0.1, 0),
        ({"drift_correction": True}, 20, 0.1, 0),
        ({"rounds": 3}, 3, 1, 0),
        ({"steps": 5}, 2, 1, 0),
        ({"epochs": 0.5}, 2, 0.5, 0),
        ({"method": "fedavg"}, 2, 1, 0),
    ],
)
def test_only_a_schedule_that_is_left_open_has_short_rounds(given, rounds, epochs, momentum):
    plan = starting_plan(**given)
    assert (plan.rounds, plan.epochs, plan.server_momentum) == (rounds, epochs, momentum)


@pytest.mark.slow
def test_the_default_schedule_is_kept_on_resuming(run, clients):
    options = {"sites": clients[1:], "rounds": None, "steps": None}
    first, results = run(alone=True, **options)
    assert first.rounds == 20 and all(one.federated.loss < one.start.loss for one in results.values())
    second, _ = run(resume=True, **options | {"rounds": 21})
    assert (second.rounds, second.terms.plan.epochs, second.terms.plan.server_momentum) == (21, 0.1, 0.7)


@pytest.mark.slow
def test_drift_correction_adds_each_sites_last_gap_to_the_average(run, tmp_path):
    run("plain", steps=1)
    run(steps=1, drift_correction=True)
    first, counts = sent_updates(tmp_path / "out", 1)
    plain, corrected = (sent_updates(tmp_path / name, 2)[0] for name in ("plain", "out"))
    for name in first:
        gap = weighted_mean(first, counts) - first[name]
        assert np.abs(corrected[name] - plain[name] - gap).max() < 1e-5 < np.abs(gap).max()


@pytest.mark.slow
def test_a_personal_finish_stays_at_the_site(run, tmp_path):
    plain, _ = run("plain", rounds=1, steps=1)
    personal, results = run(rounds=1, steps=1, personal_steps=4)
    assert np.array_equal(shared_weights(tmp_path / "out"), shared_weights(tmp_path / "plain"))
    assert [one.metrics for one in personal.exchanges] == [one.metrics for one in plain.exchanges]
    for last in personal.exchanges[-3:]:
        assert results[last.site].federated.loss != last.metrics["received-loss"]
        assert not np.array_equal(*(shared_weights(tmp_path / "out" / x) for x in ("", f"sites/{last.site}")))


@pytest.mark.slow
def test_short_rounds_go_through_every_example_once_an_epoch(run, clients, monkeypatch):
    seen = []
    loss = LocalTrainer.loss
    monkeypatch.setattr(LocalTrainer, "loss", lambda self, x, random: seen.append(id(x)) or loss(self, x, random))
    _, results = run(sites=clients[1:2], rounds=4, steps=None, epochs=0.25)
    assert len(seen) == len(set(seen)) == results["east"].examples == 8


@pytest.mark.slow
def test_private_updates_have_the_stated_noise_and_epsilon(run, tmp_path):
    privacy = Privacy(epsilon=4.0, clip=0.01)
    for name in ("out", "again"):
        np.random.seed(0)
        federation, results = run(name, privacy=privacy)
    first, second = (sent_updates(tmp_path / name, 1)[0]["east"] for name in ("out", "again"))
    # By the Gaussian mechanism's tables, (4, 1e-5) takes a noise of 1.081 times the sensitivity in one release.
    assert np.std(first - second) / 2**0.5 == pytest.approx(1.081 * 0.02 * 2**0.5, rel=0.03)
    assert results["east"].epsilon == pytest.approx(4.0)
    assert all(set(one.metrics) <= {"num-examples"} for one in federation.exchanges)
    with pytest.raises(RunFailed):
        run(resume=True, rounds=3, privacy=privacy)  # Nothing is left to spend.
