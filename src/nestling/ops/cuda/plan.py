"""What a deep memory's kernels are compiled for."""

from dataclasses import dataclass
from typing import Any, Self

from nestling.ops.deep_rule import NORM_EPS, PROJECTIONS, DeepRule

TILE = 16  # tokens, which is the least that a tensor core takes


def padded(size: int) -> int:
    return max(TILE, 1 << (size - 1).bit_length())


def obstacle(rule: DeepRule, dim: int, hidden: int) -> str | None:
    """Why there are no kernels for this memory. Larger ones outgrow shared memory, or take ages to compile."""
    longer = 64 if rule.erase or rule.adaptive else 128
    if min(dim, hidden) > 64 or max(dim, hidden) > longer:
        return f"head size and hidden width may be up to 64 and {longer}, in either order; not {dim} and {hidden}"
    return None


@dataclass(frozen=True)
class Plan:
    """`D` and `F` are `dim` and `hidden` padded, and `P` is a memory's size. `k_memory` is k's number, or 0."""

    dim: int
    hidden: int
    D: int
    F: int
    P: int
    M: int
    momentum: bool
    erase: bool
    self_target: bool
    reads_each_token: bool
    loss: str
    huber_limit: float
    max_rate: float
    precision: str
    q_memory: int
    k_memory: int
    v_memory: int
    rate_memory: int
    decay_memory: int
    C: int = TILE
    levels: int = TILE.bit_length() - 1
    BLOCK: int = 4096
    eps: float = NORM_EPS

    @classmethod
    def of(cls, rule: DeepRule, dim: int, hidden: int, momentum: bool, coarse: bool) -> Self:
        """`coarse` products are TF32, which is finer than bfloat16 inputs. Otherwise three of those make one."""
        numbers: dict[str, Any] = {
            f"{x}_memory": rule.adaptive.index(x) + 1 if x in rule.adaptive else 0 for x in PROJECTIONS
        }
        return cls(
            *(dim, hidden, padded(dim), padded(hidden), 2 * dim * hidden, rule.memories),
            *(momentum, rule.erase, rule.self_target, rule.read == "token"),
            *(rule.loss, float(rule.huber_limit), float(rule.max_rate), "tf32" if coarse else "tf32x3"),
            **numbers,
        )

    @property
    def launch(self) -> dict[str, int]:
        """One stage, since a load that was fetched ahead could miss the store before it."""
        return {"num_warps": 8 if self.D * self.F >= 4096 else 4, "num_stages": 1}
