"""One layer of a Nestling model (94-97)."""

from collections.abc import Mapping

from torch import Tensor, nn

from nestling import ops
from nestling.memory import State
from nestling.memory.blocks import Linear, RMSNorm
from nestling.models.config import NestlingConfig
from nestling.models.levels import Tap


class MLP(nn.Module):
    """SwiGLU. `taps` add the levels' changes to the matrices that they name."""

    def __init__(self, config: NestlingConfig) -> None:
        super().__init__()
        self.backend = config.backend
        self.gate = Linear(config.hidden_size, config.intermediate_size)
        self.up = Linear(config.hidden_size, config.intermediate_size)
        self.down = Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor, taps: Mapping[str, Tap]) -> Tensor:
        def project(name: str, x: Tensor) -> Tensor:
            y = getattr(self, name)(x)
            return taps[name](x, y) if name in taps else y

        return project("down", ops.swiglu(project("gate", x), project("up", x), backend=self.backend))


class Block(nn.Module):
    """A memory and then an MLP, each behind a norm and beside a residual."""

    def __init__(self, config: NestlingConfig) -> None:
        super().__init__()
        self.mixer_norm = RMSNorm(config.hidden_size, config.backend)
        self.mixer = config.create_mixer()
        self.mlp_norm = RMSNorm(config.hidden_size, config.backend)
        self.mlp = MLP(config)

    @property
    def outputs(self) -> list[nn.Module]:
        """The projections that write to the residual stream. A memory calls its own `out`."""
        return [self.mlp.down, *(part for name, part in self.mixer.named_modules() if name.split(".")[-1] == "out")]

    def forward(
        self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None, taps: Mapping[str, Tap]
    ) -> tuple[Tensor, State]:
        y, state = self.mixer(self.mixer_norm(x), state, mask, reset)
        x = x + y
        return x + self.mlp(self.mlp_norm(x), taps), state
