"""What a user does with each stored kind of file. Each runs in a copy of one format version's folder."""

import nestling
from nestling import lab
from nestling.training import train

TEXT = "The keeper of the light at Orm is Bela Tarn. She counts 41 ships a week, and 7 in a storm.\n"
LAB = {"pairs": 2, "steps": 2, "seeds": 1, "batch_size": 2}


class RunAgain(Exception):
    """The lab did not use its stored result."""


def _read(model, memory=None):
    reader = nestling.Reader(model, memory)
    return {"loss": reader.read(TEXT).loss, "text": reader.generate("The", max_new_tokens=4)}


def _taught():
    reader = nestling.Reader("graft", "graft.memory")
    labels = reader.predict(["aaaa", "zzzz"])
    return _read("graft", "graft.memory") | {"labels": labels, "confidence": reader.ask("Who?", 1).confidence}


def _resumed():
    result = train("text.txt", out="checkpoint", resume=True)
    return {"steps": result.steps, "valid_loss": result.valid_loss}


def _lab_result():
    def refuse(description, share):
        raise RunAgain(description)

    outcome = lab.run("mqar", "gated_delta", "lab", progress=refuse, **LAB)
    return {"parameters": outcome.parameters, "accuracy": outcome.accuracy[0]}


USES = {
    "model": lambda: _read("model"),
    "model's memory": lambda: _read("model", "model.memory"),
    "graft": lambda: _read("graft"),
    "graft's memory": _taught,
    "checkpoint": _resumed,
    "lab result": _lab_result,
}
