"""Train a small Hope on Python's own source, then read code that it has not seen with its levels on and frozen."""

import argparse
import logging
import tempfile
from pathlib import Path

from rich.console import Console
from rich.progress import Progress
from transformers.utils.logging import disable_progress_bar

import nestling

# Training takes the standard library's single-file modules, and `logging` is a package.
UNSEEN = Path(logging.__file__)
PROMPT = "\n\nclass MemoryHandler(Handler):\n    def"


def train(out: str, minutes: float) -> None:
    print(f"Training a small Hope on Python's standard library for {minutes:g} minutes.", flush=True)
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=1)
        result = nestling.training.train(
            out=out,
            minutes=minutes,
            config={"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4},
            levels=(64, 256),
            vocab_size=2048,
            optimizer="muon",
            valid_every=500,
            progress=lambda description, share: bar.update(task, description=description, completed=share),
        )
    print(
        f"{result.parameters:,} parameters, {result.tokens:,} tokens, {result.tokens_per_second:,.0f} tokens a second "
        f"on the {result.backend} back end. Validation: {result.valid_bits_per_byte:.3f} bits per byte."
    )


def read(out: str, max_tokens: int) -> nestling.Reader:
    print("\nReading the logging package, which training never saw. Lower is better.", flush=True)
    learning, frozen = nestling.Reader(out), nestling.Reader(out, frozen=True)
    for name, reader in (("levels on", learning), ("frozen", frozen)):
        reading = reader.read(UNSEEN.read_text(encoding="utf-8"), max_tokens)
        print(f"  {name:<10} {reading.bits_per_byte:.3f} bits per byte, perplexity {reading.perplexity:.1f}")
    return learning


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=3.5, help="how long to train")
    parser.add_argument("--max-tokens", type=int, default=20_000, help="how much to read")
    arguments = parser.parse_args()
    nestling.ops.tune_process()
    disable_progress_bar()

    Path("runs").mkdir(exist_ok=True)
    out = tempfile.mkdtemp(prefix="demo-", dir="runs")
    train(out, arguments.minutes)
    reader = read(out, arguments.max_tokens)
    sample = reader.generate(PROMPT, max_new_tokens=120, temperature=0.7, top_p=0.9, seed=0)
    print("\nA sample, after that reading:", end="")
    print("".join(letter for letter in PROMPT + sample if letter.isprintable() or letter == "\n"))
    print(f"\nThe model and its loss plot are in {out}")


if __name__ == "__main__":
    main()
