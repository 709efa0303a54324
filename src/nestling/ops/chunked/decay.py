"""Products of decays between any two tokens of a chunk."""

import torch
import torch.nn.functional as F
from torch import Tensor


def decay_table(log_decay: Tensor) -> Tensor:
    """From log decays [...,C], the table [...,C+1,C+1] of what step t keeps of step i: zero where i > t.

    Step 0 is the chunk's start. Each entry is its own sum, since a difference of cumulative sums loses a small decay
    after a large one, and is NaN after a decay of zero.
    """
    steps = F.pad(log_decay, (1, 0))
    index = torch.arange(steps.shape[-1], device=steps.device)
    sums = torch.where(index[:, None] > index, steps[..., None], 0).cumsum(-2)
    return sums.exp().tril()
