"""The contract of every memory, run over every registered layer and back end. Registering a layer covers it."""

from nestling import memory
from nestling.testing import MemoryContract, cases_of

# A rule that erases nothing adds up a repeated token until its decay, of 1 in 4,096 at the slowest, balances that.
ADDITIVE = {"hebbian": 4096}


class TestEveryMemory(MemoryContract):
    cases = (
        *(case for name in memory.names() for case in cases_of(name, largest_state=ADDITIVE.get(name, 100))),
        *cases_of("titans", "chunk1", chunk_size=1),
        *cases_of("titans", "chunk_start", read="chunk_start"),
        *cases_of("hope", "chunk1", chunk_size=1),
        *cases_of("hope", "momentum", momentum=True),
        *cases_of("hope", "all_adaptive", adaptive=("q", "k", "v", "rate", "decay")),
        *cases_of("hope", "printed", momentum=True, max_rate=0.2, printed=("whole_weights", "undamped", "unhalved")),
        *cases_of("attention", "persistent", persistent=3),
    )
