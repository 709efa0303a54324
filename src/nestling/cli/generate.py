"""`nestling generate`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nestling.cli.output import JsonFlag, print_json, say
from nestling.cli.process import prepare_process


def generate(
    model: Annotated[Path, Argument(help="A trained model's folder.")],
    prompt: Annotated[str, Argument(help="The text to continue.")],
    memory: Annotated[
        Path | None, Option(metavar="FILE", help="A memory file to go on from. It is not changed.")
    ] = None,
    max_new_tokens: Annotated[int, Option(min=0, help="Stop after this many tokens.")] = 100,
    temperature: Annotated[float, Option(min=0, help="Above 0, sample instead of taking the likeliest token.")] = 0.0,
    top_p: Annotated[float | None, Option(help="Sample among the likeliest tokens that make up this share.")] = None,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1, help="Makes sampling repeatable.")] = None,
    frozen: Annotated[bool, Option("--frozen", help="Stop the levels' updates.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Continue a prompt, printing the new text as it comes."""
    prepare_process()
    from nestling.reader import Reader

    on_text = None if as_json else partial(say, end="")
    text = Reader(model, memory, frozen).generate(prompt, max_new_tokens, temperature, top_p, seed, on_text)
    if as_json:
        print_json({"text": text})
    else:
        say("")
