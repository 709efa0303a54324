import json
from typing import NamedTuple

import pytest

from nestling.cli import main
from nestling.training import train
from tests.training.small_run import CONFIG, OPTIONS, TEXT


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refusal(self):
        """The message of a user's mistake, without the progress before it."""
        assert (self.code, self.out) == (2, "")
        message = self.err[self.err.index("Error: ") :]
        assert len(message.splitlines()) <= 2
        return message


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, in a folder that holds text.txt."""
    monkeypatch.setattr("nestling.ops.tune_process", lambda: None)  # its settings would outlive the test
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    (folder / "text.txt").write_text(TEXT)
    train(folder / "text.txt", out=folder / "model", config=CONFIG, steps=12, lr=0.03, **OPTIONS)
    return folder / "model"
