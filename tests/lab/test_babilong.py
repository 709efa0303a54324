"""Training for BABILong: its stories, its examples, and the command."""

import json
import re
from itertools import chain, pairwise
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch

from nestling import lab, memory
from nestling.data.babi import Story, question_prompt
from nestling.data.corpus import Corpus, Text
from nestling.lab.babilong.examples import Examples, Filler
from nestling.lab.babilong.job import new_babilong_model
from nestling.lab.babilong.run import write_corpus
from nestling.lab.babilong.stories import TASKS, tell
from nestling.lab.babilong.vocabulary import UNKNOWN_WORD, task_words, word_tokenizer
from nestling.labels import UNSCORED
from nestling.progress import silent
from nestling.training.curricula import draw_length
from nestling.training.metrics_log import read_log
from nestling.training.sizing import model_config
from tests.training.small_run import TEXT, contents, weights

PROSE = "It rained all day. Nobody spoke of it! Was the garden wet? A long and quiet evening followed. "
SMALL = {"steps": 6, "length": 128, "batch_tokens": 128, "config": {"hidden_size": 8, "intermediate_size": 8}}
OPPOSITES = {"north": "south", "south": "north", "east": "west", "west": "east"}


def write_questions(path, count):
    """Stories of qa1, in the format of bAbI's files."""
    random = Random("test")
    lines = []
    for _ in range(count):
        events = list(tell("qa1", random))
        question = random.choice(events[-1].questions)
        lines += [f"{number} {event.fact}" for number, event in enumerate(events, 1)]
        lines.append(f"{len(events) + 1} {question.text} \t{question.answer}\t1")
    Path(path).write_text("\n".join(lines))


def solve(facts, question):
    """Answer from the sentences alone, as a reader would."""
    rooms, holders, trails, answers = {}, {}, {}, {}
    for fact in facts:
        if found := re.fullmatch(r"The (\w+) is (\w+) of the (\w+)\.", fact):
            one, side, other = found.groups()
            for subject, way, anchor in ((one, side, other), (other, OPPOSITES[side], one)):
                answers[f"What is {way} of the {anchor}?"] = subject
                answers[f"What is the {subject} {way} of?"] = anchor
        elif found := re.fullmatch(r"(\w+) .* to the (\w+)\.", fact):
            person, room = found.groups()
            rooms[person] = answers[f"Where is {person}?"] = room
            for thing in [thing for thing in holders if holders[thing] == person]:
                trails.setdefault(thing, []).append(room)
        elif found := re.fullmatch(r"(\w+) \w+ the (\w+) to (\w+)\.", fact):
            giver, thing, receiver = found.groups()
            assert holders[thing] == giver
            holders[thing] = receiver
            answers[f"What did {giver} give to {receiver}?"] = thing
            answers[f"Who gave the {thing}?"] = answers[f"Who gave the {thing} to {receiver}?"] = giver
            answers[f"Who received the {thing}?"] = answers[f"Who did {giver} give the {thing} to?"] = receiver
        else:
            person, verb, thing = re.fullmatch(r"(\w+) (.*) the (\w+)(?: there)?\.", fact).groups()
            if verb in ("discarded", "dropped", "left", "put down"):
                assert holders.pop(thing) == person
                answers[f"Who has the {thing}?"] = "nobody"
            else:
                holders[thing] = answers[f"Who has the {thing}?"] = person
                if person in rooms and thing not in trails:
                    trails[thing] = [rooms[person]]
    for thing, trail in trails.items():
        answers[f"Where is the {thing}?"] = trail[-1]
        answers |= {f"Where was the {thing} before the {after}?": before for before, after in pairwise(trail)}
    return answers[question]


@pytest.fixture(scope="module")
def tokenizer():
    return word_tokenizer(Text.of([PROSE]), 300)


@pytest.fixture
def examples(tokenizer):
    return Examples(tokenizer, Filler(np.array(tokenizer(PROSE * 3)["input_ids"][1:]), tokenizer))


@pytest.mark.parametrize("task", TASKS)
def test_every_answer_follows_from_the_facts_and_every_word_is_known(task, tokenizer):
    random = Random(1)
    asked = 0
    for _ in range(10):
        facts = []
        for event in tell(task, random):
            facts.append(event.fact)
            for question in chain(event.questions, *event.easier):
                assert solve(facts, question.text) == question.answer
                assert UNKNOWN_WORD not in tokenizer.tokenize(f"{question_prompt(question.text)} {question.answer}")
                asked += 1
        assert UNKNOWN_WORD not in tokenizer.tokenize(" ".join(facts))
    assert asked > 50


@pytest.mark.parametrize("length", [64, 500])
def test_a_target_is_the_latest_place_of_the_person_who_is_asked_for(length, examples, tokenizer):
    batch = examples.generated("qa1", 8, length, [0])
    assert batch.inputs.shape == (8, length)
    for inputs, targets in zip(*batch, strict=True):
        assert targets.max() != UNSCORED
        for place in np.flatnonzero(targets != UNSCORED):
            text = tokenizer.decode(inputs[: place + 1].tolist())
            person = re.search(r"(\w+) is in the$", text)[1]
            rooms = re.findall(rf"{person} \w+ (?:back )?to the (\w+) \.", text)
            assert tokenizer.decode([targets[place]]) == rooms[-1]
    assert (examples.generated("qa1", 8, length, [0]).inputs == batch.inputs).all()
    assert (examples.generated("qa1", 8, length, [1]).inputs != batch.inputs).any()


def test_a_scored_story_has_its_facts_in_order_and_one_question_at_the_end(examples, tokenizer):
    story = Story(["Mary went to the office.", "Mary moved to the kitchen."], "Where is Mary?", "kitchen")
    inputs, targets = examples.final_questions([story], 300, [0])
    pattern = r".* mary went to the office \. .*mary moved to the kitchen \. .*answer : mary is in the"
    assert re.fullmatch(pattern, tokenizer.decode(inputs[0].tolist()))
    assert targets[0].tolist() == [UNSCORED] * 299 + examples.encode("kitchen")


def test_decoys_resemble_facts_but_none_is_one(examples, tokenizer):
    words = examples.encode(" ".join(task_words("qa1")))
    examples.filler.add_decoys([examples.encode("Mary went back to the office.")] * 500, words, share=0.5)
    text = tokenizer.decode(examples.filler.draw(np.random.default_rng(0), 5000)[0].tolist())
    assert text.count("mary went") > 50
    assert not re.search(r"mary went (back )?to the office \.", text)


def test_lookalikes_get_their_share_of_the_draws(examples):
    examples.filler.favour_lookalikes(examples.encode("garden"), share=0.6)
    ids, starts = examples.filler.draw(np.random.default_rng(0), 20_000)
    assert np.isin(ids, examples.encode("garden")).sum() / len(starts) == pytest.approx(0.6 + 0.4 / 4, abs=0.03)


@pytest.mark.parametrize(
    ("length", "share", "shortest", "longest"),
    [(4096, 0.0, 64, 128), (4096, 0.5, 256, 1024), (4096, 1.0, 256, 4096), (100, 0.5, 64, 100)],
)
def test_lengths_grow_from_a_few_facts_to_long_gaps_and_short_ones_never_stop(length, share, shortest, longest):
    curriculum = lab.BabilongSettings.of(task="qa2", length=length).curriculum()
    random = np.random.default_rng(0)
    lengths = [draw_length(curriculum, share, random) for _ in range(500)]
    assert shortest <= min(lengths) < 1.05 * shortest
    assert 0.95 * longest < max(lengths) <= longest


def test_a_task_has_its_own_defaults_which_options_override():
    settings = lab.BabilongSettings.of(task="qa2", minutes=1.0, config={"hidden_size": 96})
    assert settings.steps is None
    assert (settings.config["hidden_size"], settings.config["num_hidden_layers"]) == (96, 2)
    assert lab.BabilongSettings.of().config["num_hidden_layers"] == 1


def test_mamba_starts_by_forgetting_more_than_the_layers_beside_it(tmp_path):
    write_corpus(tmp_path, Text.of([TEXT]), 300, silent)
    tokenizer = Corpus.open(tmp_path).tokenizer

    def mixers(**options):
        settings = lab.BabilongSettings.of(mixer=["mamba2", "gated_delta"], config={"num_hidden_layers": 2}, **options)
        return [block.mixer.state_dict() for block in new_babilong_model(settings, tokenizer).layers]

    mamba, delta = mixers()
    torch.testing.assert_close(mamba, mixers(forgetting=1e-3)[0])
    torch.testing.assert_close(delta, mixers(forgetting=1e-7)[1])


@pytest.mark.parametrize("mixer", [*memory.names(), ["hope", "retnet"]], ids=str)
def test_every_convolution_spans_a_fact(mixer):
    config = model_config(lab.BabilongSettings.of(mixer=mixer, config={"num_hidden_layers": 2}), 300)
    taps = [weight for name, weight in config.create_mixer().named_parameters() if name.endswith("taps")]
    assert bool(taps) == ("conv_size" in memory.option_names(config.mixers()[0]))
    assert all(len(weight) == 8 for weight in taps)


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_weights(tmp_path):
    (tmp_path / "book.txt").write_text(TEXT)
    options = SMALL | {"length": 256, "save_every": 2}

    def stop(description, share):
        if description.startswith("step 3"):
            raise KeyboardInterrupt

    lab.train_babilong(tmp_path / "book.txt", out=tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        lab.train_babilong(tmp_path / "book.txt", out=tmp_path / "parts", progress=stop, **options)
    lab.train_babilong(out=tmp_path / "parts", resume=True)
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")
    whole, parts = (
        [record["length"] for record in read_log(tmp_path / run / "log.jsonl")] for run in ("whole", "parts")
    )
    assert parts == whole
    assert len(set(parts)) > 3


def test_the_folder_is_scored_at_more_tokens_than_the_books_have(cli):
    write_questions("qa1_test.txt", 2)
    flags = ["--steps=2", "--length=64", "--set=hidden_size=8", "--set=mixer_options.conv_size=5"]
    assert cli("lab", "babilong", "text.txt", "--out=model", *flags, "--json").json()["steps"] == 2
    assert json.loads(Path("model/config.json").read_text())["mixer_options"]["conv_size"] == 5
    scored = cli("eval", "babilong", "model", "text.txt", "--questions=qa1_test.txt", "--lengths=9000", "--trials=2")
    assert re.search(r"qa1 +9,000 +model +2 ", scored.out)
    assert "repeated" in scored.err

    before = contents(Path("model"))
    Path("other.txt").write_text(TEXT[:5000])
    assert "already holds a model" in cli("lab", "babilong", "text.txt", "--out=model").refusal()
    assert "--task" in cli("lab", "babilong", "--out=model", "--resume", "--task=qa2").refusal()
    assert "other.txt" in cli("lab", "babilong", "other.txt", "--out=model", "--resume").refusal()
    assert contents(Path("model")) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "FILES"),
        (["missing.txt"], "missing.txt"),
        (["text.txt", "--task=qa6"], "qa6"),
        (["text.txt", "--mixer=nope"], "nope"),
        (["text.txt", "--length=10"], "--length"),
        (["text.txt", "--set=colour=1"], "colour"),
        (["text.txt", "--length=1000000", "--batch-size=100000"], "GB"),
    ],
)
def test_a_mistake_is_refused_and_leaves_no_folder(arguments, message, cli):
    assert message in cli("lab", "babilong", *arguments, "--out=model").refusal()
    assert not Path("model").exists()


@pytest.mark.slow
def test_a_model_learns_qa1_and_answers_beyond_its_training_length(cli):
    write_questions("qa1_test.txt", 40)
    Path("unseen.txt").write_text(TEXT[16_000:])
    Path("book.txt").write_text(TEXT[:16_000])
    flags = ["--mixer=gated_delta", "--steps=800", "--length=512", "--json"]
    assert cli("lab", "babilong", "book.txt", "--out=model", *flags).json()["valid_accuracy"] >= 0.9
    flags = ["--questions=qa1_test.txt", "--lengths=2048", "--trials=40", "--json"]
    (score,) = cli("eval", "babilong", "model", "unseen.txt", *flags).json()["scores"]
    assert score["accuracy"] >= 0.9
