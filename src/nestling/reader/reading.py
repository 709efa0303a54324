"""The score of a text."""

import math
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    """`loss` is in nats, summed over the scored `tokens`, which spell `bytes` of UTF-8. Readings can be added."""

    tokens: int = 0
    loss: float = 0.0
    bytes: int = 0
    state_bytes: int = 0
    skipped_chunks: int = 0

    @property
    def perplexity(self) -> float:
        """Per token. NaN if nothing was scored."""
        mean = self.loss / self.tokens if self.tokens else math.nan
        return math.inf if mean > math.log(sys.float_info.max) else math.exp(mean)

    @property
    def bits_per_byte(self) -> float:
        """Comparable between tokenizers. NaN if nothing was scored."""
        return self.loss / math.log(2) / self.bytes if self.bytes else math.nan

    def __add__(self, later: "Reading") -> "Reading":
        state_bytes = later.state_bytes or self.state_bytes
        return Reading(
            self.tokens + later.tokens,
            self.loss + later.loss,
            self.bytes + later.bytes,
            state_bytes,
            self.skipped_chunks + later.skipped_chunks,
        )
