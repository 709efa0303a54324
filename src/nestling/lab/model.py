"""The study's model around any cell, and its attention control."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nestling.lab.cells import Cell, Slots
from nestling.lab.probes import Probe
from nestling.memory.rotary import rotate_at

_ALL = slice(None)


def _mlp(dim: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(dim, 4 * dim), nn.SiLU(), nn.Linear(4 * dim, dim))


class RecurrentBlock(nn.Module):
    """A cell and an MLP. A `mirror` cell reads backwards, and the two are `merged` by a projection or averaged.

    A causal block keeps its unused mirror and merge, because the study's parameter counts include them.
    """

    def __init__(self, dim: int, cell: Cell, mirror: Cell | None, merged: bool, causal: bool) -> None:
        super().__init__()
        self.cell_norm = nn.LayerNorm(dim)
        self.mlp_norm = nn.LayerNorm(dim)
        self.mlp = _mlp(dim)
        self.cell = cell
        self.mirror = mirror
        self.causal = causal
        self.merge = nn.Linear(2 * dim, dim) if merged else None
        if self.merge:
            self.merge.load_state_dict({"weight": torch.eye(dim).repeat(1, 2) / 2, "bias": torch.zeros(dim)})
        for module in (self.mirror, self.merge):
            if causal and module is not None:
                module.requires_grad_(False)

    def forward(self, x: Tensor, time: Tensor, slots: Slots) -> Tensor:
        """The outputs at `slots`. Each direction stops at the last slot that it comes to."""
        normed = self.cell_norm(x)
        length = x.shape[1]
        first, last = (0, length - 1) if isinstance(slots, slice) else (int(slots[0]), int(slots[-1]))
        y = self.cell(normed if last == length - 1 else normed[:, : last + 1].contiguous(), slots)
        if self.mirror is not None and not self.causal:
            backwards = normed[:, first:].flip(1)
            other = (
                self.mirror(backwards, _ALL).flip(1)
                if isinstance(slots, slice)
                else self.mirror(backwards, length - 1 - slots)
            )
            y = (y + other) / 2 if self.merge is None else self.merge(torch.cat([y, other], 2))
        x = x[:, slots] + y
        return x + self.mlp(self.mlp_norm(x))


class AttentionBlock(nn.Module):
    """Attention and an MLP, which the time vector shifts, scales and gates from a start at zero (adaLN-Zero)."""

    def __init__(self, dim: int, heads: int, rotary: bool, causal: bool) -> None:
        super().__init__()
        self.heads = heads
        self.rotary = rotary
        self.causal = causal
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)
        self.mlp = _mlp(dim)
        self.modulation = nn.Linear(dim, 6 * dim)
        for weight in self.modulation.parameters():
            nn.init.zeros_(weight)

    def forward(self, x: Tensor, time: Tensor, slots: Slots) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(F.silu(time)).chunk(6)
        q, k, v = self.qkv(F.layer_norm(x, x.shape[2:], 1 + scale, shift)).unflatten(2, (3, self.heads, -1)).unbind(2)
        if self.rotary:
            q, k = rotate_at(torch.arange(x.shape[1], device=x.device)[None], q.shape[3] // 2, q, k)
        y = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=self.causal
        )
        x = x[:, slots] + gate * self.out(y.transpose(1, 2)[:, slots].flatten(2))
        return x + mlp_gate * self.mlp(F.layer_norm(x, x.shape[2:], 1 + mlp_scale, mlp_shift))


class LabModel(nn.Module):
    """Embeddings, blocks and a tied head. The study's diffusion time is always 0.5, so its vector is a learned bias.

    A `plain` model learns recall in far fewer steps. It adds neither that bias nor positions, and its head is not tied.
    """

    time_features: Tensor

    def __init__(
        self,
        task: Probe,
        dim: int,
        layers: int,
        block: Callable[[], nn.Module],
        positions: bool,
        plain: bool = False,
    ) -> None:
        super().__init__()
        vocabulary, length = task.shape
        self.answers = vocabulary - task.masked
        self.embed = nn.Embedding(vocabulary, dim)
        self.time = nn.Linear(dim, dim)
        self.norm = nn.LayerNorm(dim)
        has_positions = positions and task.positions and not plain
        self.positions = nn.Parameter(torch.randn(length, dim)) if has_positions else None
        self.blocks = nn.ModuleList(block() for _ in range(layers))
        self.places = nn.Parameter(torch.randn(length, dim)) if task.bottleneck else None
        self.decoder = (
            nn.Sequential(nn.LayerNorm(dim), _mlp(dim), nn.LayerNorm(dim), _mlp(dim)) if task.bottleneck else None
        )
        self.head = nn.Linear(dim, self.answers, bias=False) if plain else None
        self.adds_time = not plain and not isinstance(self.blocks[0], AttentionBlock)
        angles = 0.5 * 1000 ** torch.linspace(0, 1, dim // 2)
        self.register_buffer("time_features", torch.cat([angles.sin(), angles.cos()]), persistent=False)

    def forward(self, inputs: Tensor, scored: Tensor) -> Tensor:
        """The logits [N,V] of the N places that `scored` [B,T] marks. The top block computes only their columns."""
        time = self.time(self.time_features)
        columns = scored.any(0).nonzero()[:, 0]
        offset = time if self.adds_time else torch.zeros_like(time)
        x = self.embed(inputs) + (offset if self.positions is None else self.positions[: inputs.shape[1]] + offset)
        for block in self.blocks[:-1]:
            x = block(x, time, _ALL)
        if self.decoder is not None and self.places is not None:
            x = self.decoder(self.blocks[-1](x, time, columns.new_tensor([x.shape[1] - 1])) + self.places[columns])
        else:
            x = self.blocks[-1](x, time, _ALL if len(columns) == x.shape[1] else columns)
        wanted = scored[:, columns]
        head = self.embed.weight[: self.answers] if self.head is None else self.head.weight
        return self.norm(x.flatten(0, 1) if wanted.all() else x[wanted]) @ head.T
