"""Endless stories of bAbI's first five tasks, in its words, from a simulation of people, rooms and objects."""

from collections.abc import Iterator
from itertools import pairwise
from random import Random
from typing import NamedTuple

from nestling.errors import check_choice

PLACES = ("bathroom", "bedroom", "garden", "hallway", "kitchen", "office")
_PEOPLE = ("Daniel", "John", "Mary", "Sandra")
_GIVERS = ("Bill", "Fred", "Jeff", "Mary")
_OBJECTS = ("apple", "football", "milk")
_MOVES = ("journeyed", "moved", "travelled", "went", "went back")
_TAKES = ("got", "grabbed", "picked up", "took")
_DROPS = ("discarded", "dropped", "left", "put down")
_GIVES = ("gave", "handed", "passed")
_OPPOSITES = {"north": "south", "south": "north", "east": "west", "west": "east"}
# The chance that a person who can do so gives, takes or drops something. They are higher than bAbI's, so that even a
# short story has the turns that are hard to follow.
_GIVING_SHARE = 0.6
_TAKING_SHARE = 0.7
_DROPPING_SHARE = 0.35
_EARLIER_ROOM_SHARE = 0.4

TASKS = {"qa1": 10, "qa2": 30, "qa3": 50, "qa4": 2, "qa5": 24}
"""The facts in a story of each task."""


class Question(NamedTuple):
    text: str
    answer: str


class Event(NamedTuple):
    """A fact, and all that can be asked once it has been told.

    `easier` has a list for each kind of question that this task builds on: an object is found by way of its holder.
    """

    fact: str
    questions: list[Question]
    easier: tuple[list[Question], ...] = ()


def tell(task: str, random: Random) -> Iterator[Event]:
    """One story of a task."""
    check_choice("--task", task, TASKS)
    if task == "qa4":
        yield from _directions(random)
        return
    world = _World(random, _GIVERS if task == "qa5" else _PEOPLE)
    ask = {"qa1": world.where_people, "qa2": world.where_objects, "qa3": world.where_before, "qa5": world.gifts}[task]
    first_steps = [world.where_people, world.who_holds]
    easier = {"qa2": first_steps, "qa3": [*first_steps, world.where_objects]}.get(task, [])
    for _ in range(TASKS[task]):
        person = random.choice(world.people)
        fact = world.move(person) if task == "qa1" else world.act(person, may_give=task == "qa5")
        yield Event(fact, ask(), tuple(ask_easier() for ask_easier in easier))


def _directions(random: Random) -> Iterator[Event]:
    """Three rooms in a line. Each of the two facts can be asked from either end."""
    first, middle, last = random.sample(PLACES, 3)
    direction = random.choice(list(_OPPOSITES))
    relations = [(first, direction, middle), (middle, direction, last)]
    questions = []
    for one, way, other in random.sample(relations, 2):
        forms = [(one, way, other), (other, _OPPOSITES[way], one)]
        for subject, side, anchor in forms:
            questions.append(Question(f"What is {side} of the {anchor}?", subject))
            questions.append(Question(f"What is the {subject} {side} of?", anchor))
        yield Event("The {} is {} of the {}.".format(*random.choice(forms)), list(questions))


class _World:
    """Where everyone and everything is. Questions rest only on what has been told, and starting rooms are not told."""

    def __init__(self, random: Random, people: tuple[str, ...]) -> None:
        self.random = random
        self.people = people
        self.rooms = {name: random.choice(PLACES) for name in people}  # An object has none until it is first taken.
        self.holders: dict[str, str] = {}
        self.told_rooms: dict[str, str] = {}
        self.trails: dict[str, list[str]] = {thing: [] for thing in _OBJECTS}  # the rooms that each is known to pass
        self.last_gifts: dict[str, tuple[str, str]] = {}

    def act(self, person: str, may_give: bool) -> str:
        """Let `person` do something that is possible, and return the sentence that tells it."""
        random = self.random
        room = self.rooms[person]
        held = [thing for thing, holder in self.holders.items() if holder == person]
        lying = [thing for thing in _OBJECTS if thing not in self.holders and self.rooms.get(thing, room) == room]
        if may_give and held and random.random() < _GIVING_SHARE:
            receiver = random.choice([other for other in self.people if other != person])
            return self._give(person, random.choice(held), receiver)
        if held and random.random() < _DROPPING_SHARE:
            return self._drop(person, random.choice(held))
        if lying and random.random() < _TAKING_SHARE:
            return self._take(person, random.choice(lying))
        return self.move(person)

    def move(self, person: str) -> str:
        room = self.random.choice([place for place in PLACES if place != self.rooms[person]])
        self.rooms[person] = room
        self.told_rooms[person] = room
        for thing, holder in self.holders.items():
            if holder == person:
                self.rooms[thing] = room
                self.trails[thing].append(room)
        return f"{person} {self.random.choice(_MOVES)} to the {room}."

    def _take(self, person: str, thing: str) -> str:
        self.holders[thing] = person
        self.rooms[thing] = self.rooms[person]
        if person in self.told_rooms and not self.trails[thing]:
            self.trails[thing].append(self.told_rooms[person])
        return self._handling(person, _TAKES, thing)

    def _drop(self, person: str, thing: str) -> str:
        del self.holders[thing]
        return self._handling(person, _DROPS, thing)

    def _handling(self, person: str, verbs: tuple[str, ...], thing: str) -> str:
        return f"{person} {self.random.choice(verbs)} the {thing}{self.random.choice(('', ' there'))}."

    def _give(self, person: str, thing: str, receiver: str) -> str:
        self.holders[thing] = receiver
        self.rooms[thing] = self.rooms[receiver]
        self.last_gifts = {thing: (person, receiver)}
        return f"{person} {self.random.choice(_GIVES)} the {thing} to {receiver}."

    def where_people(self) -> list[Question]:
        return [Question(f"Where is {person}?", room) for person, room in self.told_rooms.items()]

    def who_holds(self) -> list[Question]:
        """No task of bAbI asks this. It is the first step towards where an object is."""
        handled = [thing for thing in _OBJECTS if thing in self.rooms]
        return [Question(f"Who has the {thing}?", self.holders.get(thing, "nobody")) for thing in handled]

    def where_objects(self) -> list[Question]:
        return [Question(f"Where is the {thing}?", trail[-1]) for thing, trail in self.trails.items() if trail]

    def where_before(self) -> list[Question]:
        """As in bAbI, most of these ask about an object's latest room, and some about the one before."""
        questions = []
        for thing, trail in self.trails.items():
            moves = list(pairwise(trail))[-2:]
            asked = moves if self.random.random() < _EARLIER_ROOM_SHARE else moves[-1:]
            questions += [Question(f"Where was the {thing} before the {after}?", before) for before, after in asked]
        return questions

    def gifts(self) -> list[Question]:
        questions = []
        for thing, (giver, receiver) in self.last_gifts.items():
            questions.append(Question(f"What did {giver} give to {receiver}?", thing))
            questions.append(Question(f"Who gave the {thing}?", giver))
            questions.append(Question(f"Who gave the {thing} to {receiver}?", giver))
            questions.append(Question(f"Who received the {thing}?", receiver))
            questions.append(Question(f"Who did {giver} give the {thing} to?", receiver))
        return questions
