"""A memory of your own: the delta rule with a decay for each key channel.

nestling --plugin examples/own_memory.py check channel_delta
nestling --plugin examples/own_memory.py train --mixer channel_delta --out model
nestling --plugin examples/own_memory.py lab diagnose channel_delta
"""

import torch.nn.functional as F

from nestling import memory, ops


@memory.register("channel_delta")
class ChannelDelta(memory.LinearMemory):
    def __init__(self, dim, heads, backend="auto"):
        super().__init__(dim, heads, backend=backend)
        self.rate = memory.Gate(dim, heads, start=0.0)
        self.decay = memory.Gate(dim, dim, start=5.0)

    def rule(self, x, q, k, v, **stream):
        """S = Diag(alpha) S + eta k (v - S^T k)^T. `stream` brings the state, padding and resets."""
        log_alpha = F.logsigmoid(self.decay(x)).view(k.shape)
        eta = self.rate(x).sigmoid()[..., None]
        return ops.scan(q, k, eta * v, g=log_alpha, a=-eta * k, **stream)
