"""The part that keeps recent hidden states and n-grams with the tokens that followed them. It needs no gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any, Self

import torch
from torch import Tensor

from nestling.continuum.candidates import ORDERS, Candidates, Entries, Prediction, context_hashes, find_candidates
from nestling.continuum.counts import SPANS, Counts
from nestling.continuum.gate import Gate, load_gate
from nestling.continuum.hooks import fold_channels, is_unwritten, unwritten
from nestling.continuum.part import LogitsPart, Model, Saved, register
from nestling.errors import InputError
from nestling.memory import State
from nestling.ops.backends import no_autocast
from nestling.ops.pointwise import LEAST_LOG, softmax_summary

KEY_LENGTH = 127 * 4
"""Keys are whole numbers of this norm. Their products are then exact, so no batch or thread count changes a ranking."""

_KEY_WIDTH = 192
_LONGEST_BLOCK = 128
_HISTORY = max(ORDERS) - 1
_LEAST_WEIGHT = 0.02  # of a new block in the running moments
_MOST_SILENT_TOKENS = 1536  # So early in a text, attention sees all entries, and the cache gains nothing.
_NOISE_SHARE = 0.85  # of a blind guess's loss
_LEAST_NOISE = 7.0  # nats. A small vocabulary leaves no gap between text and a blind guess.
_MOST_REPEATS = 32  # A block whose tokens each come this often, on average, is no text.

Observer = Callable[[slice, Prediction, Candidates], object]
"""Is shown the positions of each piece of a call, and what the model and the cache say about them."""


@register
@dataclass(frozen=True)
class PredictionCache(LogitsPart):
    """A ring of N entries, one for each token. Tokens wait in an open block, and enter the ring together.

    - `keys` [B,N,K]: hidden states, standardised by the running `mean` and `variance` [B,D] and folded.
    - `contexts` [B,N,orders]: hashes of the last tokens.
    - `followers` [B,N]: the tokens that came next. `follower_logs` [B,N]: the model's log-probabilities of them.
    - `seen`, `expected` and `ages`: those of `Counts`. `bias` [B,V]: what the gate made of them.
    - `open.*`: the open block's `hidden` states, `expected` sums, `tokens` after the few that came before them, and
      those tokens' `logs`. `open.next_logs` [B,V] are the log-probabilities of the token that comes next.
    - `written` and `filled` [B]: the entries ever written, and the tokens in the open block.
    """

    name = "prediction_cache"
    writes_from_logits = True

    @classmethod
    def empty(cls, model: Model, batch: int) -> Self | None:
        return cls(cls.initial_state(model, batch)) if model.config.prediction_cache else None

    @classmethod
    def initial_state(cls, model: Model, batch: int) -> State:
        config = model.config
        size = config.prediction_cache
        block = min(_LONGEST_BLOCK, size // 4)
        floats = {
            "keys": (size, min(_KEY_WIDTH, config.hidden_size)),
            "mean": (config.hidden_size,),
            "variance": (config.hidden_size,),
            "follower_logs": (size,),
            "seen": (SPANS, config.vocab_size),
            "expected": (SPANS, config.vocab_size),
            "ages": (config.vocab_size,),
            "bias": (config.vocab_size,),
            "open.hidden": (block, config.hidden_size),
            "open.expected": (config.vocab_size,),
            "open.logs": (block,),
            "open.next_logs": (config.vocab_size,),
        }
        whole_numbers = {"contexts": (size, len(ORDERS)), "followers": (size,), "open.tokens": (_HISTORY + block,)}
        state = State({name: unwritten((batch, *shape), torch.float32, model.device) for name, shape in floats.items()})
        state |= {name: unwritten((batch, *shape), torch.int32, model.device) for name, shape in whole_numbers.items()}
        state |= {name: torch.zeros(batch, dtype=torch.long, device=model.device) for name in ("written", "filled")}
        return state

    def advance(
        self, model: Model, logits: Tensor | None, hidden: Tensor, ids: Tensor, predicts: bool, frozen: bool
    ) -> tuple[Tensor | None, State]:
        """A frozen cache is used and not written. The change of the logits carries no gradient."""
        if logits is None:
            row = _Row(self.state, model)
            row.pass_over(ids)
            return None, row.state() if row.written else self.state
        gate = load_gate(model.config.prediction_gate, logits.device)
        output = torch.empty_like(logits, dtype=torch.float32)
        corrected = []

        def correct(piece: slice, prediction: Prediction, candidates: Candidates) -> None:
            gate.correct(prediction, candidates, output[piece])
            corrected.append(piece)

        state = self.read_blocks(model, gate, logits, hidden, ids, frozen, correct if predicts else None)
        if not corrected:
            return logits, state
        silent = slice(corrected[0].start)
        output[silent] = logits[silent].detach()
        return (output + (logits - logits.detach()) if logits.requires_grad else output), state

    @torch.no_grad()
    def read_blocks(
        self,
        model: Model,
        gate: Gate,
        logits: Tensor,
        hidden: Tensor,
        ids: Tensor,
        frozen: bool,
        observer: Observer | None,
    ) -> State:
        """The state after the tokens. Once the ring holds enough, `observer` is shown what it says about them."""
        row = _Row(self.state, model)
        if frozen and not row.written:
            return self.state
        silent_tokens = min(row.window or 1, _MOST_SILENT_TOKENS)
        cuts = {0, len(ids), *range(row.block - row.filled, len(ids), row.block)}
        with no_autocast(logits):
            for piece in starmap(slice, pairwise(sorted(cuts))):
                if row.filled == row.block and not frozen:
                    row.close_block(ids[piece.start], gate)
                prediction = row.prediction(logits[piece].detach().float(), model.config.backend)
                states = hidden[piece].float()
                if observer and row.written >= silent_tokens:
                    contexts = context_hashes(row.after_history(ids[piece]))
                    queries = row.keys_of(states)
                    candidates = find_candidates(row.entries(), queries, contexts, prediction, model.config.backend)
                    observer(piece, prediction, candidates)
                if frozen:
                    row.pass_over(ids[piece])
                else:
                    row.append(states, ids[piece], prediction)
        return row.state()

    def describe(self) -> dict[str, Any]:
        return {"entries": min(int(self.state["written"][0]), self.state["followers"].shape[1])}

    def save(self) -> Saved:
        keys = self.state["keys"]
        small = unwritten(keys.shape, torch.int8, keys.device) if is_unwritten(keys) else keys.to(torch.int8)
        return Saved({**self.state, "keys": small})

    def load(self, saved: Saved, model: Model) -> Self:
        keys = saved.tensors.get("keys")
        if keys is not None and keys.ndim == 3 and keys.shape[1] != model.config.prediction_cache:
            raise InputError(f"its prediction_cache is {keys.shape[1]}, not {model.config.prediction_cache}")
        part = super().load(Saved({**saved.tensors, **({} if keys is None else {"keys": keys.float()})}), model)
        if part.state["followers"].max() >= model.config.vocab_size:
            raise InputError("the tensor 'followers' has a token that is outside the vocabulary")
        if part.state["filled"].max() > part.state["open.hidden"].shape[1]:
            raise InputError("the tensor 'filled' counts more tokens than a block has")
        return part


class _Row:
    """One row's tensors, without their first axis. Each change replaces a tensor, and writes into none."""

    def __init__(self, state: State, model: Model) -> None:
        self.window: int | None = getattr(model.config, "window", None)
        self.tensors = {name: tensor[0] for name, tensor in state.items()}
        self.written = int(state["written"])
        self.filled = int(state["filled"])
        self.size = len(self.tensors["followers"])
        self.block = len(self.tensors["open.hidden"])

    def state(self) -> State:
        counts = {"written": self.written, "filled": self.filled}
        tensors = self.tensors | {name: self.tensors[name].new_tensor(count) for name, count in counts.items()}
        return State({name: tensor[None] for name, tensor in tensors.items()})

    def counts(self) -> Counts:
        return Counts(self.tensors["seen"], self.tensors["expected"], self.tensors["ages"], self.size, self.window)

    def prediction(self, logits: Tensor, backend: str) -> Prediction:
        return Prediction(logits, softmax_summary(logits, backend), self.counts(), self.tensors["bias"])

    def entries(self) -> Entries:
        count = min(self.written, self.size)
        names = ("keys", "contexts", "followers", "follower_logs")
        keys, contexts, followers, follower_logs = (self.tensors[name][:count] for name in names)
        ages = (self.written - 1 - torch.arange(count, device=keys.device)) % self.size + 1
        return Entries(keys, contexts, followers, follower_logs, ages, self.filled, KEY_LENGTH**2)

    def keys_of(self, hidden: Tensor) -> Tensor:
        variance = self.tensors["variance"]
        standard = (hidden - self.tensors["mean"]) * (variance + 1e-3 * variance.mean() + 1e-12).rsqrt()
        folded = fold_channels(standard, self.tensors["keys"].shape[1])
        return (KEY_LENGTH * torch.nn.functional.normalize(folded, dim=1)).round().clamp(-127, 127).nan_to_num(0)

    def after_history(self, ids: Tensor) -> Tensor:
        """The ids [T] behind the few tokens that came before them."""
        return torch.cat([self.tensors["open.tokens"][self.filled : self.filled + _HISTORY], ids])

    def append(self, hidden: Tensor, ids: Tensor, prediction: Prediction) -> None:
        tensors = self.tensors
        later_logs = prediction.log_chances(torch.arange(len(ids) - 1, device=ids.device), ids[1:])
        logs = torch.cat([tensors["open.next_logs"][ids[:1]], later_logs])
        tensors["open.logs"] = _with_rows(tensors["open.logs"], self.filled, logs)
        tensors["open.next_logs"] = (prediction.logits[-1] - prediction.summary.log_totals[-1]).clamp(min=LEAST_LOG)
        tensors["open.hidden"] = _with_rows(tensors["open.hidden"], self.filled, hidden)
        tensors["open.tokens"] = _with_rows(tensors["open.tokens"], _HISTORY + self.filled, ids)
        tensors["open.expected"] = tensors["open.expected"] + prediction.summary.sums
        self.filled += len(ids)

    def pass_over(self, ids: Tensor) -> None:
        """Drop the open block, whose last follower is now unknown, and keep only the history."""
        self._open_block(self.after_history(ids)[-_HISTORY:])

    def close_block(self, follower: Tensor, gate: Gate) -> None:
        """Write the full open block into the ring, now that the `follower` of its last token has come."""
        tokens = self.tensors["open.tokens"]
        followers = torch.cat([tokens[_HISTORY + 1 :], follower[None]]).long()
        if self._is_text(followers):
            self._write(context_hashes(tokens), followers)
            self._count(followers, gate)
        self._open_block(tokens[-_HISTORY:])

    def _is_text(self, followers: Tensor) -> bool:
        """Noise or a repeated token would push text out of the ring, and skew the counts for long."""
        expected = self.tensors["open.expected"]
        loss = -(expected[followers] / self.block).clamp(min=1e-30).log().mean()
        is_finite = expected.sum().isfinite() and self.tensors["open.hidden"].sum().isfinite()
        is_varied = len(followers.unique()) * _MOST_REPEATS > self.block
        return bool(is_finite and is_varied and loss <= max(_LEAST_NOISE, _NOISE_SHARE * math.log(len(expected))))

    def _write(self, contexts: Tensor, followers: Tensor) -> None:
        tensors = self.tensors
        hidden = tensors["open.hidden"]
        weight = max(_LEAST_WEIGHT, self.block / (self.written + self.block))
        tensors["mean"] = tensors["mean"].lerp(hidden.mean(0), weight)
        tensors["variance"] = tensors["variance"].lerp((hidden - tensors["mean"]).square().mean(0), weight)
        logs = torch.cat([tensors["open.logs"][1:], tensors["open.next_logs"][followers[-1:]]])
        entries = {"keys": self.keys_of(hidden), "contexts": contexts, "followers": followers, "follower_logs": logs}
        for name, rows in entries.items():
            tensors[name] = _with_rows(tensors[name], self.written % self.size, rows)
        self.written += self.block

    def _count(self, followers: Tensor, gate: Gate) -> None:
        counts = self.counts().after_block(followers, self.tensors["open.expected"])
        self.tensors |= {"seen": counts.seen, "expected": counts.expected, "ages": counts.ages}
        self.tensors["bias"] = gate.bias(counts.features(slice(None)))

    def _open_block(self, history: Tensor) -> None:
        for name in ("open.hidden", "open.expected", "open.tokens", "open.logs", "open.next_logs"):
            old = self.tensors[name]
            self.tensors[name] = unwritten(old.shape, old.dtype, old.device)
        self.tensors["open.tokens"] = _with_rows(self.tensors["open.tokens"], 0, history)
        self.filled = 0


def _with_rows(tensor: Tensor, start: int, rows: Tensor) -> Tensor:
    copy = tensor.clone(memory_format=torch.contiguous_format)
    copy[start : start + len(rows)] = rows
    return copy
