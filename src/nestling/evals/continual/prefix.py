"""Many short prompts after one long prefix, whose keys and values are computed once and never copied for a row."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from nestling.memory import State
from nestling.memory.rotary import rotate
from nestling.models import GraftForCausalLM
from nestling.models.graft.layer import run_layer
from nestling.models.stack import Stack, Tokens

_BLOCK = 512


class PrefixBranches(NamedTuple):
    """All rows' tokens lie in one sequence of S slots. `sees` [B,S] marks each row's own, and its ancestors'."""

    model: GraftForCausalLM
    states: list[State]
    sees: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, stack: Stack, prefix: Tokens) -> Self:
        ids, states = stack.pad([prefix])[0], stack.empty(1)
        for block in ids.split(_BLOCK, 1):
            states = stack.run(stack.embed(block), block, states)[1]
        return cls(cast(GraftForCausalLM, stack.model), states, torch.ones_like(ids, dtype=torch.bool))

    def read(self, parents: Sequence[int], rows: Sequence[Tokens]) -> tuple[Tensor, "PrefixBranches"]:
        backbone, inherited = self.model.backbone.model, self.sees[list(parents)]
        ids = torch.tensor([token for row in rows for token in row], device=inherited.device)
        lengths, places = ids.new_tensor(list(map(len, rows))), torch.arange(len(ids), device=ids.device)
        owner = torch.repeat_interleave(lengths)
        offset = places - (lengths.cumsum(0) - lengths)[owner]
        sees = torch.cat([inherited, owner == torch.arange(len(rows), device=ids.device)[:, None]], 1)
        visible = sees[owner].tril(inherited.shape[1])
        x, states = backbone.embed_tokens(ids[None]), []
        cos, sin = backbone.rotary_emb(x, (inherited.sum(1)[owner] + offset)[None])
        attention: Any = _Attention(tuple(turn.chunk(2, -1)[0][:, :, None] for turn in (cos, sin)), visible)
        for layer, state in zip(backbone.layers, self.states, strict=True):
            x, state = run_layer(layer, self.model.config, None, x, state, attention, {})
            states.append(state)
        x = backbone.norm(x)[0]
        hidden = x.new_zeros(len(rows), int(lengths.max()), x.shape[1]).index_put((owner, offset), x)
        return hidden, PrefixBranches(self.model, states, sees)


class _Attention:
    """Stands in for a `WindowPass`, with any mask `visible` [T,S]."""

    def __init__(self, turn: tuple[Tensor, ...], visible: Tensor) -> None:
        self.turn, self.bias = turn, torch.where(visible, 0.0, -torch.inf)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, state: State) -> tuple[Tensor, State]:
        q, k, v = (x.transpose(1, 2) for x in (rotate(q, *self.turn), rotate(k, *self.turn), v))
        keys, values = torch.cat([state["keys"], k], 2), torch.cat([state["values"], v], 2)
        y = F.scaled_dot_product_attention(q, keys, values, self.bias.to(q.dtype), scale=scale, enable_gqa=True)
        return y.transpose(1, 2).flatten(2), State(keys=keys, values=values)
