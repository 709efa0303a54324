"""Running fla-core's kernels without Triton's search for their fastest settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch


@contextmanager
def untuned() -> Iterator[None]:
    """Give each kernel that is new to this process one configuration, for a check that does not time it.

    The search compiles hundreds of variants, which takes minutes for each size. Triton keeps its results under the list
    of the candidates, so a later search in another process is not affected.
    """
    from triton.runtime.autotuner import Autotuner

    all_candidates = Autotuner.prune_configs

    def one_candidate(tuner: Autotuner, arguments: dict[str, Any]) -> list[Any]:
        # More warps leave less code to each thread, and so compile sooner. Fewer stages need less shared memory.
        return [min(all_candidates(tuner, arguments), key=lambda config: (-config.num_warps, config.num_stages))]

    with patch.object(Autotuner, "prune_configs", one_candidate):
        yield
