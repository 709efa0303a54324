"""Every report, with markup in its names and texts, as Chromium builds it. `make test-browser` runs these."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.federated.conftest import flags
from tests.learning.conftest import FIRST, SECOND, base, write_rows  # noqa: F401
from tests.test_docs import SMALL, SMALL_COMPARISON
from tests.training.small_run import TEXT

pytestmark = pytest.mark.browser

NAME = "<img src=x onerror=this.after(6*7)>"
MARKUP = f"</title></text></svg>\"'><script>document.write('<marquee>')</script>{NAME}"


def reading(base):  # noqa: F811
    Path(f"{NAME}.txt").write_text(MARKUP)
    return ["read", base, f"{NAME}.txt", "--report=out.html"]


def continual(base):  # noqa: F811
    rows = write_rows(Path(f"{NAME}.csv"), [(text, NAME + label) for text, label in FIRST + SECOND])
    return ["eval", "continual", base, rows, "--out=out", "--tasks=2", "--orders=1", "--methods=learn"]


def comparison(_):
    Path(f"{NAME}.txt").write_text(TEXT[:400])
    Path("plan.toml").write_text(f"{SMALL_COMPARISON}[designs.{json.dumps(MARKUP)}]\nmixer = 'delta'")
    return ["eval", "compare", "text.txt", f"--test={NAME}.txt", "--out=out", "--config=plan.toml"]


def lab(_):
    settings = "task = 'mqar'\npairs = 2\nsteps = 1\nseeds = 1\nbatch_size = 2"
    cases = f"[cases]\n{json.dumps(MARKUP)} = {{ arm = 'delta', paper = {json.dumps(MARKUP)} }}"
    Path("plan.toml").write_text(f"title = {json.dumps(MARKUP)}\n{settings}\n{cases}")
    return ["lab", "sweep", "plan.toml", "--out=out"]


def mixing(_):
    for seed, name in enumerate((f"{NAME}.csv", "b.csv")):
        write_rows(Path(name), np.random.default_rng(seed).normal(size=(90, 3)).astype(str), f"a,{NAME},label")
    return ["theory", "mix", f"{NAME}.csv", "b.csv", "--report=out.html", *SMALL["theory mix"]]


def federation(base):  # noqa: F811
    Path(f"{NAME}.txt").write_text(MARKUP + TEXT[:900])
    return ["federate", "local", base, *flags([f"{NAME}.txt", "text.txt"], "out"), "--one-process"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        self.text += text


def in_chromium(file, profile):
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    options = ["--headless", "--no-first-run", f"--user-data-dir={profile}", *(f"--disable-{x}" for x in quiet)]
    options += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [shutil.which("chromium") or "chromium", *options, "--dump-dom", file.absolute().as_uri()]
    return Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)


def test_unescaped_markup_would_show(tmp_path):
    (file := tmp_path / "raw.html").write_text(MARKUP)
    page = in_chromium(file, tmp_path / "profile")
    assert "marquee" in page.tags and "42" in page.text


@pytest.mark.parametrize("command", [reading, continual, comparison, lab, mixing, federation])
def test_markup_stays_text(command, cli, base, tmp_path_factory):  # noqa: F811
    outcome = cli(*command(base))
    assert outcome.code == 0, outcome.err
    (file,) = Path().rglob("*.html")
    page = in_chromium(file, tmp_path_factory.mktemp("profile"))
    assert not page.tags & {"script", "img", "marquee"} and "onerror" not in page.attributes
    assert "onerror" in page.text
