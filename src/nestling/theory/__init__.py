"""In-context learning theory: linear attention with an MLP head, its polynomial surrogate, and advice on data mixing.

Paper A is Demir and Dogan, arXiv 2509.15152, and paper B theirs at 2510.25753. Lu is Lu et al., arXiv 2405.11751.
Shapes use N for contexts, L for a context's pairs, D for the input's size, M for the width and P for penalties.
"""

from nestling.theory.activations import Expansion, hermite_expansion
from nestling.theory.closed_form import exact_linear_error, lu_error
from nestling.theory.embedding import embed
from nestling.theory.equivalent import equivalent_errors
from nestling.theory.estimators import HermiteSurrogate, LinearAttention, MLPHead
from nestling.theory.sampling import Batch, World
from nestling.theory.setting import Setting, Source
from nestling.theory.simulation import Errors, simulate, sweep

__all__ = [
    "Batch",
    "Errors",
    "Expansion",
    "HermiteSurrogate",
    "LinearAttention",
    "MLPHead",
    "Setting",
    "Source",
    "World",
    "embed",
    "equivalent_errors",
    "exact_linear_error",
    "hermite_expansion",
    "lu_error",
    "simulate",
    "sweep",
]
