import json
from pathlib import Path

import pytest

import nestling
from tests.training.small_run import TEXT

FIRST, SECOND = TEXT[5000:5300], TEXT[9000:9300]


@pytest.fixture(autouse=True)
def files(cli):
    Path("first.txt").write_text(FIRST)
    Path("second.txt").write_text(SECOND)


def test_read_reports_what_the_library_does(cli, model):
    reading = nestling.Reader(model).read(FIRST)
    expected = {key: getattr(reading, key) for key in ("tokens", "perplexity", "bits_per_byte", "state_bytes")}
    assert cli("read", model, "first.txt", "--json").json() == expected | {"skipped_chunks": 0}
    assert f"{reading.bits_per_byte:.4f} bits per byte" in cli("read", model, "first.txt").out


def test_files_json_lines_and_a_memory_file_all_continue_one_stream(cli, model):
    Path("both.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in (FIRST, SECOND)))
    whole = cli("read", model, "first.txt", "second.txt", "--json").json()
    assert cli("read", model, "both.jsonl", "--json").json() == whole
    parts = [cli("read", model, name, "--memory=memory", "--json").json() for name in ("first.txt", "second.txt")]
    assert (parts[0]["bits_per_byte"] + parts[1]["bits_per_byte"]) / 2 == pytest.approx(
        whole["bits_per_byte"], rel=1e-6
    )


def test_max_tokens_counts_over_all_files(cli, model):
    first = cli("read", model, "first.txt", "--json").json()["tokens"]
    for limit in (5, first, first + 5):
        assert cli("read", model, "first.txt", "second.txt", "--max-tokens", limit, "--json").json()["tokens"] == limit


def test_frozen_and_generate_use_the_memory_and_save_nothing(cli, model):
    fresh = cli("read", model, "second.txt", "--memory=memory", "--frozen", "--json").json()
    assert not Path("memory").exists()
    cli("read", model, "first.txt", "--memory=memory")
    saved = Path("memory").read_bytes()
    assert cli("read", model, "second.txt", "--memory=memory", "--frozen", "--json").json() != fresh
    text = cli("generate", model, "def", "--memory=memory", "--max-new-tokens=9", "--json").json()["text"]
    assert text == nestling.Reader(model, "memory").generate("def", max_new_tokens=9)
    assert Path("memory").read_bytes() == saved


def test_the_streamed_text_is_the_json_text(cli, model):
    command = ("generate", model, "def", "--temperature=0.8", "--top-p=0.5", "--seed=3", "--max-new-tokens=12")
    text = cli(*command, "--json").json()["text"]
    assert text
    assert cli(*command).out == text + "\n"


def test_a_bad_file_or_memory_stops_read_before_it_starts(cli, model, monkeypatch):
    cli("read", model, "first.txt", "--memory=memory")
    whole = Path("memory").read_bytes()
    Path("cut").write_bytes(whole[:-100])
    Path("late.jsonl").write_text('{"text": "fine"}\n{"text": ')
    monkeypatch.setattr(nestling.Reader, "read", lambda *_: pytest.fail("reading started"))
    for arguments, cause in [
        (["late.jsonl", "--memory=memory"], "late.jsonl, line 2"),
        (["--memory=cut"], "cut is cut short"),
        (["--memory=second.txt"], "not a memory file"),
        (["--memory=nowhere/memory"], "cannot write --memory"),
        (["--max-tokens=0"], "--max-tokens"),
    ]:
        assert cause in cli("read", model, "first.txt", *arguments).refusal()
    assert (Path("memory").read_bytes(), Path("cut").read_bytes()) == (whole, whole[:-100])
    assert Path("second.txt").read_text() == SECOND
    assert "nothing" in cli("read", "nothing", "first.txt").refusal()
    assert "nothing does not exist" in cli("generate", model, "def", "--memory=nothing").refusal()


def test_escapes_and_markup_stay_text(cli, model, monkeypatch):
    name = "[bold]\x1b]0;title\x07.txt"
    assert r"[bold]\x1b]0;title\x07.txt does not exist" in cli("read", model, name).refusal()
    monkeypatch.setattr(nestling.Reader, "generate", lambda *arguments: arguments[-1]("a\x1b[2J\r\x9b\tb\n"))
    assert cli("generate", model, "def").out == "a\\x1b[2J\\r\\x9b\tb\n\n"


def test_the_bar_shows_a_name_as_it_is(cli, model, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    Path("first.txt").rename("[red]name.txt")
    assert "in [red]name.txt" in cli("read", model, "[red]name.txt").err
