"""The tokens that followed states and n-grams like the present ones, and the evidence for each."""

from typing import NamedTuple

import torch
from torch import Tensor

from nestling import ops
from nestling.continuum.counts import COUNT_FEATURES, Counts
from nestling.ops.pointwise import LEAST_LOG, SoftmaxSummary, top_k

ORDERS = (1, 2, 3, 5)
"""How many last tokens each kind of n-gram matches."""

FEATURES = 16 + 3 * len(ORDERS) + COUNT_FEATURES

_NEIGHBOURS = 64
_SHARPNESS = (10.0, 25.0)  # The factors of the cosine in the two softmaxes over the neighbours.
_MULTIPLIER = 1_000_003
_MODULUS = 2**31 - 1


class Entries(NamedTuple):
    """The n entries of a ring that hold something.

    `follower_logs` [n] are the log-probabilities that the model gave the `followers`. `ages` [n] count back from the
    open block, which has `open_tokens`. The product of a key with itself is `unit`.
    """

    keys: Tensor
    contexts: Tensor
    followers: Tensor
    follower_logs: Tensor
    ages: Tensor
    open_tokens: int
    unit: float


class Candidates(NamedTuple):
    """C different pairs of a position and a token, with their `features` [C,FEATURES]. Positions ascend."""

    positions: Tensor
    tokens: Tensor
    features: Tensor


class Prediction(NamedTuple):
    """The model's `logits` [T,V] with their `summary`, and the `bias` [V] that the gate drew from the `counts`."""

    logits: Tensor
    summary: SoftmaxSummary
    counts: Counts
    bias: Tensor

    def log_chances(self, positions: Tensor, tokens: Tensor) -> Tensor:
        """The model's own log-probabilities [C] of C pairs."""
        return (self.logits[positions, tokens] - self.summary.log_totals[positions]).clamp(min=LEAST_LOG)


def context_hashes(tokens: Tensor) -> Tensor:
    """For each of the tokens after the first `max(ORDERS) - 1`, a hash of each order [T,orders] that ends with it."""
    windows = tokens.long().unfold(0, max(ORDERS), 1).flip(1)
    hashes = [windows[:, 0]]
    for back in range(1, max(ORDERS)):
        hashes.append((hashes[-1] * _MULTIPLIER + windows[:, back]) % _MODULUS)
    return torch.stack([hashes[order - 1] for order in ORDERS], 1).int()


def find_candidates(
    entries: Entries, queries: Tensor, contexts: Tensor, prediction: Prediction, backend: str = "auto"
) -> Candidates:
    """For T positions with keys `queries` [T,K] and `contexts` [T,orders].

    No feature depends on the model's width or vocabulary, so one gate serves many models.
    """
    length, vocabulary = prediction.logits.shape
    products, nearest = top_k(ops.linear(queries, entries.keys), min(_NEIGHBOURS, len(entries.keys)), backend)
    cosines = products / entries.unit
    near_positions = torch.arange(length, device=nearest.device).repeat_interleave(nearest.shape[1])
    gram_positions, gram_entries = _equal_pairs(contexts[:, 0], entries.contexts[:, 0])
    matches = (contexts[gram_positions] == entries.contexts[gram_entries]).float()

    pair_positions = torch.cat([near_positions, gram_positions])
    pair_entries = torch.cat([nearest.flatten(), gram_entries])
    pairs, slots = (pair_positions * vocabulary + entries.followers[pair_entries]).unique(return_inverse=True)
    positions = pairs // vocabulary
    tokens = pairs % vocabulary
    near_slots, gram_slots = slots.split([len(near_positions), len(gram_positions)])

    weights = [(sharpness * cosines).softmax(1) for sharpness in _SHARPNESS] + [torch.ones_like(cosines)]
    votes = _sums(torch.stack(weights, 2).flatten(0, 1), near_slots, len(pairs))
    closest = cosines.new_zeros(len(pairs)).scatter_reduce_(0, near_slots, cosines.flatten(), "amax")
    gram_counts = _sums(matches, gram_slots, len(pairs))
    context_counts = _sums(matches, gram_positions, length)[positions]
    pair_ages = entries.ages[pair_entries] + entries.open_tokens + pair_positions
    ages = pair_ages.new_zeros(len(pairs)).scatter_reduce_(0, slots, pair_ages, "amin", include_self=False).float()

    # An entry says most where its follower surprised the model.
    near_logs = entries.follower_logs[nearest]
    weighted_logs = weights[0] * near_logs
    weighted_misses = weights[0] * -near_logs.expm1()
    near_surprise = _sums(torch.stack([weighted_logs, weighted_misses], 2).flatten(0, 1), near_slots, len(pairs))
    gram_logs = _sums(entries.follower_logs[gram_entries, None], gram_slots, len(pairs))

    own = [
        prediction.log_chances(positions, tokens) / 5,
        prediction.bias[tokens],
        closest,
        (ages / 1000).log() / 2,
        (ages > (prediction.counts.window or torch.inf)).float(),  # The model has not seen it.
        prediction.summary.entropies[positions] / 3,
        prediction.summary.top_logs[positions],
        cosines.amax(1)[positions],
        cosines.amin(1)[positions],
        near_surprise[:, 0] / (votes[:, 0] + 1e-9) / 5,
        (near_surprise[:, 1].clamp(min=0) + 1e-4).log() / 5,
        gram_logs[:, 0] / (gram_counts[:, 0] + 1e-9) / 5,
        weighted_logs.sum(1)[positions] / 3,
    ]
    shares = (votes[:, :2] + 1e-4).log() / 5
    near = [shares, votes[:, 2:].log1p()]
    grams = [gram_counts.log1p(), gram_counts / (context_counts + 1), context_counts.log1p() / 3]
    features = torch.cat([torch.stack(own, 1), *near, *grams, prediction.counts.features(tokens)], 1)
    return Candidates(positions, tokens, features)


def _equal_pairs(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """The indices [P] of each query and key that are equal, in ascending order."""
    ordered, order = keys.sort(stable=True)
    firsts = torch.searchsorted(ordered, queries.contiguous())
    counts = torch.searchsorted(ordered, queries.contiguous(), right=True) - firsts
    query_indices = torch.repeat_interleave(counts)
    shifts = firsts - (counts.cumsum(0) - counts)
    places = torch.arange(len(query_indices), device=keys.device) + shifts[query_indices]
    return query_indices, order[places]


def _sums(values: Tensor, slots: Tensor, count: int) -> Tensor:
    """[count,F]: the sum of the `values` [P,F] in each of their `slots` [P]."""
    return values.new_zeros(count, values.shape[1]).index_add_(0, slots, values)
