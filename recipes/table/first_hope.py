"""A plugin with Hope's initial weights of Nestling 0.1, for the comparison in defaults.toml."""

from torch import nn

from nestling import memory


@memory.register("first_hope")
class FirstHope(memory.Hope):
    """Its hidden units start with a variance of one."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.normal_(self.w_in)
        nn.init.normal_(self.w_out, std=1 / self.head_dim)
