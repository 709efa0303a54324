import json
import math
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from nestling.errors import InputError
from nestling.training import Diverged, Loop, LoopSettings
from nestling.training.loop import schedule
from nestling.training.settings import OPTIMIZERS

SETTINGS = LoopSettings(steps=20, lr=0.05, save_every=5, valid_every=10, precision="float32")


class Regression:
    """A job with no text in it, whose inputs depend on what it carries."""

    def __init__(self, before_step=lambda step: None, spoil=lambda loss, step: loss):
        self.before_step = before_step
        self.spoil = spoil
        self.carried = torch.zeros(4)

    def loss(self, model, step, part):
        self.before_step(step)
        x = torch.randn(8, 4) + self.carried
        self.carried = x.mean(0)
        return self.spoil((model(x) - x).square().mean(), step), 8

    def release(self, part):
        pass

    def validate(self, model):
        return {"error": float((model(torch.eye(4)) - torch.eye(4)).square().mean())}

    def state_dict(self):
        return {"carried": self.carried}

    def load_state_dict(self, tensors):
        self.carried = tensors["carried"]


def make_loop(folder, job=None, settings=SETTINGS, width=16):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.1), nn.Linear(width, 4))
    return Loop(model, job or Regression(), settings, folder / "state.safetensors", folder / "log.jsonl")


def run(trainer):
    return trainer.run(lambda description, share: None)


def log_of(trainer, key):
    return [json.loads(line).get(key) for line in trainer.log.read_text().splitlines()]


def at_step(wanted, *signals):
    return lambda step: [signal.raise_signal(number) for number in signals if step == wanted]


def test_the_rate_rises_holds_and_falls():
    rates = [schedule(done, warmup=0.1, decay=0.5) for done in (0.05, 0.1, 0.5, 0.75, 1.0, 1.2)]
    assert rates == pytest.approx([0.5, 1, 1, 0.5, 0, 0])
    assert schedule(0.0, warmup=0, decay=0) == 1


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("signals", "saved_step"),
    [([signal.SIGINT], 8), ([signal.SIGTERM], 8), ([signal.SIGINT, signal.SIGINT], 5)],
    ids=["ctrl-c", "sigterm", "ctrl-c twice"],
)
def test_an_interrupted_run_resumes_exactly(tmp_path, optimizer, signals, saved_step):
    settings = replace(SETTINGS, optimizer=optimizer)
    handler = signal.getsignal(signal.SIGINT)
    unbroken = make_loop(tmp_path / "a", settings=settings)
    run(unbroken)
    with pytest.raises(KeyboardInterrupt):
        run(make_loop(tmp_path / "b", Regression(at_step(7, *signals)), settings))
    assert signal.getsignal(signal.SIGINT) is handler
    resumed = make_loop(tmp_path / "b", settings=settings)
    assert resumed.position.step == saved_step
    assert run(resumed).tokens == 160
    assert all(map(torch.equal, resumed.model.parameters(), unbroken.model.parameters()))
    assert log_of(resumed, "loss") == log_of(unbroken, "loss")
    assert [step for step, error in enumerate(log_of(resumed, "error"), 1) if error] == [10, 20]


@pytest.mark.parametrize(
    ("name", "spoil"), [("loss", lambda loss: loss + math.inf), ("gradient", lambda loss: (loss * 0).sqrt())]
)
def test_a_non_finite_value_stops_the_run_and_keeps_the_checkpoint(tmp_path, name, spoil):
    trainer = make_loop(tmp_path, Regression(spoil=lambda loss, step: spoil(loss) if step == 9 else loss))
    with pytest.raises(Diverged, match=f"non-finite {name} .* at step 10"):
        run(trainer)
    kept = make_loop(tmp_path)
    assert kept.position.step == 5
    assert all(parameter.isfinite().all() for parameter in kept.model.parameters())


@pytest.mark.parametrize(("size", "is_kept"), [(1.0, True), (1e9, False), (math.inf, False), (math.nan, False)])
def test_a_gradient_that_has_exploded_can_be_dropped(tmp_path, size, is_kept):
    model = nn.Linear(4, 4)
    start = model.weight.detach().clone()
    model.weight.register_hook(lambda gradient: size * gradient)
    settings = replace(SETTINGS, steps=2, weight_decay=0.0)
    run(Loop(model, Regression(), settings, tmp_path / "state", tmp_path / "log.jsonl", exploded_norm=1000))
    assert torch.equal(model.weight, start) != is_kept


@pytest.mark.parametrize("seconds_a_step", [1, 4])
def test_a_time_budget_anneals_to_its_end_at_any_speed(tmp_path, monkeypatch, seconds_a_step):
    ticks = []
    monkeypatch.setattr("nestling.training.steps.perf_counter", lambda: len(ticks) * seconds_a_step)
    trainer = make_loop(tmp_path, Regression(ticks.append), replace(SETTINGS, steps=None, minutes=2, save_every=1000))
    position = run(trainer)
    assert (position.step, position.seconds) == (120 / seconds_a_step, 120)
    rates = log_of(trainer, "lr")
    assert max(rates) == SETTINGS.lr > 15 * rates[-1] > 0


def test_a_checkpoint_that_cannot_be_used_is_named(tmp_path):
    path = make_loop(tmp_path).checkpoint
    run(make_loop(tmp_path))
    with pytest.raises(InputError, match="another model"):
        make_loop(tmp_path, width=8)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match=r"state\.safetensors is damaged"):
        make_loop(tmp_path)
    save_file({}, path, {"nestling_checkpoint": '{"format_version": 99}'})
    with pytest.raises(InputError, match="version 99"):
        make_loop(tmp_path)
