"""What the kernels cannot do is refused by name, never left out in silence."""

from typing import Any, ClassVar, NoReturn


def refuse(feature: str) -> NoReturn:
    raise ValueError(f"tileattn does not support {feature}")


class StandIn:
    """Travels through a model in a tensor's place, and says why when the model takes it for one."""

    misuse: ClassVar[str]

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(cls.misuse)

    def __getitem__(self, index: Any) -> NoReturn:
        refuse(self.misuse)

    def __getattr__(self, name: str) -> NoReturn:
        # Hooks probe their arguments with hasattr, so this must stay an AttributeError.
        raise AttributeError(f"tileattn does not support {self.misuse} (it asked for .{name})")
