"""A read-out on frozen features. It is no continuum level: no gradient reaches it, and it adapts none of the model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from nestling.models.stack import Stack, Tokens
from nestling.reader.learning.examples import by_length

DAMPING = 0.3
_NAME_WORTH = 10  # A label's name counts as one example, among at least so many.


class LabelReadout(NamedTuple):
    """The sums that solve a least-squares memory from features to labels. They do not depend on the rows' order.

    `gram` [D,D] sums z z^T, and `sums` [C,D] each label's z. `names` [C,D] has the features of the labels' own words.
    """

    gram: Tensor
    sums: Tensor
    counts: Tensor
    names: Tensor

    @classmethod
    def empty(cls, width: int) -> Self:
        return cls(*(torch.zeros(shape, dtype=torch.float64) for shape in ((width, width), (0, width), 0, (0, width))))

    def with_labels(self, names: Tensor) -> "LabelReadout":
        """With room for more labels, given the features [C,D] of their names."""
        more = len(names)
        return LabelReadout(
            self.gram, F.pad(self.sums, (0, 0, 0, more)), F.pad(self.counts, (0, more)), torch.cat([self.names, names])
        )

    def written(self, features: Tensor, labels: Tensor) -> "LabelReadout":
        """After the rows with `features` [N,D] and the numbers of their `labels` [N]."""
        sums, counts = self.sums.index_add(0, labels, features), labels.bincount(minlength=len(self.counts))
        return LabelReadout(self.gram + features.T @ features, sums, self.counts + counts, self.names)

    def whitening(self, damping: float) -> tuple[Tensor, Tensor]:
        """The labels' means [C,D], and a matrix [D,D] that turns the spread within a label into white noise."""
        total, means = self.counts.sum(), self.sums / self.counts.clamp(min=1)[:, None]
        variances = (self.gram.diagonal() / total - (self.sums.sum(0) / total).square()).clamp(min=0)
        within = (self.gram - self.sums.T @ means) / total
        values, axes = torch.linalg.eigh(within + torch.diag(damping * variances + 1e-6 * variances.mean()))
        return means, axes * values.clamp(min=1e-12).rsqrt()

    def keys(self, damping: float = DAMPING) -> tuple[Tensor, Tensor]:
        """Weights [C,D] and biases [C] that rank the labels by their whitened cosine with a row's features."""
        (means, white), seen = self.whitening(damping), self.counts > 0
        centre, hints = means[seen].mean(0), self.names - self.names[seen].mean(0)
        directions = (means - centre + hints / self.counts.clamp(min=_NAME_WORTH)[:, None]) @ white
        weights = F.normalize(directions, dim=1) @ white.T
        return weights, (-weights @ centre).masked_fill(~seen, -torch.inf)


@torch.no_grad()
def pooled_features(stack: Stack, start: int, rows: Sequence[Tokens]) -> Iterator[tuple[list[int], Tensor]]:
    """Some rows' numbers, and the mean [B,D] over their tokens and all layers of the normalised hidden states."""
    for group in by_length(rows):
        ids, mask = stack.pad([[start, *rows[at]] for at in group])
        total = _normalised(x := stack.embed(ids))
        for layer, state in enumerate(stack.empty(len(group))):
            total += _normalised(x := stack.run(x, ids, [state], layer)[0])
        sums = total.masked_fill(~mask[..., None], 0)[:, 1:].sum(1).cpu().double()
        yield group, sums / (mask[:, 1:].sum(1, keepdim=True).clamp(min=1).cpu() * (stack.depth + 1))


def name_words(label: str) -> str:
    """`card_arrival` as `card arrival`."""
    return label.replace("_", " ").strip().lower() or label


def _normalised(x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:])
