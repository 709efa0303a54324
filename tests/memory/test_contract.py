"""The contract of every memory, run over every registered layer and back end. Registering a layer covers it."""

from dataclasses import replace

from nestling import memory
from nestling.testing import MemoryContract, cases_of
from tests.models.tiny import IN_FULL

# Keys that are not of length one make the state grow with the square of the input's size.
LARGEST_STATES = dict.fromkeys(("mamba2", "retnet", "rwkv7"), (1e2, 1e6))
LARGEST_STATES["hebbian"] = (1e3, 1e5)  # It erases nothing, so the 1,024 repeats of one token add up.

CASES = (
    *(case for name in memory.names() for case in cases_of(name)),
    *cases_of("titans", "chunk1", chunk_size=1),
    *cases_of("titans", "chunk_start", read="chunk_start"),
    *cases_of("hope", "chunk1", chunk_size=1),
    *cases_of("hope", "momentum", momentum=True),
    *cases_of("hope", "all_adaptive", adaptive=("q", "k", "v", "rate", "decay")),
    *cases_of("hope", "printed", momentum=True, max_rate=0.2, printed=("whole_weights", "undamped", "unhalved")),
    *cases_of("attention", "persistent", persistent=3),
)


class TestEveryMemory(MemoryContract):
    cases = tuple(
        replace(
            case,
            largest_state=LARGEST_STATES.get(case.name, case.largest_state),
            brief=case.backend == "torch" and (case.name not in IN_FULL or case.variant == "chunk1"),
        )
        for case in CASES
    )
