"""The public interface is interface.json, which may only grow. `make reference` adds new names to it."""

import json
from pathlib import Path

from tools.reference import commands, parameters, public_names

PINNED = Path(__file__).with_name("interface.json")


def interface():
    names = {path: parameters(thing) or [] for path, thing in public_names()}
    flags = {path: [x for one in found.params for x in one.opts + one.secondary_opts] for path, found in commands()}
    return names | flags


def breaks(old, new):
    """The ways in which a call that fitted the parameters `old` fails on `new`."""
    (old_order, old_names, old_needed), (order, names, needed) = map(_parts, (old, new))
    moved = [f"{name} moved" for at, name in enumerate(old_order) if order[at : at + 1] != [name]]
    return moved + [f"{x} went" for x in old_names - names] + [f"{x} is needed" for x in needed - old_needed]


def _parts(spelled):
    flags = {one for one in spelled if one.startswith("-")}
    names = [one.partition("=")[0] for one in spelled if one not in flags]
    positional = next((at for at, name in enumerate(names) if name.startswith("*")), len(names))
    needed = {one for one in spelled if one.isidentifier()}
    return names[:positional], {*names, *flags} - {"*"}, needed


def broken():
    now, pinned = interface(), json.loads(PINNED.read_text())
    found = {path: breaks(old, now[path]) if path in now else ["went"] for path, old in pinned.items()}
    return {path: ways for path, ways in found.items() if ways}


def test_what_was_promised_still_works():
    assert not broken()


def test_nothing_is_public_by_accident():
    assert interface() == json.loads(PINNED.read_text()), "run `make reference`"


def test_breaks_are_told_from_additions():
    assert not breaks(["a", "b=1", "*", "c=2"], ["a", "b=1", "d=3", "*", "e=4", "c=2"])
    assert breaks(["a", "b=1"], ["a", "d=3", "b=1"]) == ["b moved"]
    assert breaks(["a", "*", "c=2"], ["a", "*", "c"]) == ["c is needed"]
    assert breaks(["model", "--out"], ["model", "--folder"]) == ["--out went"]


if __name__ == "__main__":
    assert not broken(), broken()
    lines = (f" {json.dumps(path)}: {json.dumps(spelled)}" for path, spelled in interface().items())
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
