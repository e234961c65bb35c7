"""A feature that the kernels lack raises an error that names it. It is never silently ignored."""

from typing import Any, ClassVar, NoReturn


def refuse(feature: str) -> NoReturn:
    raise ValueError(f"tileattn does not support {feature}")


class TensorStandIn:
    """Passes through a model in place of a tensor, and raises a clear error if the model uses it as one."""

    misuse: ClassVar[str]

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(cls.misuse)

    def __getitem__(self, index: Any) -> NoReturn:
        refuse(self.misuse)

    def __getattr__(self, name: str) -> NoReturn:
        # Hooks probe their arguments with hasattr, so this must stay an AttributeError.
        raise AttributeError(f"tileattn does not support {self.misuse} (it asked for .{name})")
