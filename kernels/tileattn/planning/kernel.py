"""What a kernel tells planning and the tools about itself."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from tileattn.config import Config
from tileattn.device.common.spec import Spec
from tileattn.planning.arguments import Arguments
from tileattn.planning.sizes import spec_of
from tileattn.problem import Problem
from tileattn.runtime import Launch
from tileattn.runtime.gpu import Gpu

C = TypeVar("C", bound=Config)
Work = Literal["prefill", "decode", "backward"]
PLAIN = "triton"  # the variant that runs on every card


class Kernel(ABC, Generic[C]):
    work: Work
    variant: str = PLAIN  # tells apart the kernels that do the same work
    config_type: type[C]

    @property
    def name(self) -> str:
        """Tuned tables store it, so it must never change."""
        return self.work if self.variant == PLAIN else f"{self.variant}_{self.work}"

    def why_unable(self, problem: Problem, gpu: Gpu) -> str | None:
        """Return why the kernel cannot take the problem, as in "it needs sm_90", or None if it can."""
        return None

    def why_slower(self, problem: Problem, gpu: Gpu) -> str | None:
        """Return why a later kernel in the registry is the better default, or None. A caller's config overrules it."""
        return None

    @abstractmethod
    def defaults(self, problem: Problem, gpu: Gpu) -> Sequence[C]:
        """Return the configs to use when no table lists one. The first that fits the card is taken."""

    @abstractmethod
    def tuning_grid(self, problem: Problem, gpu: Gpu) -> dict[str, Sequence[Any]]:
        """Return the values that `tileattn tune` tries for each setting."""

    @abstractmethod
    def launches(self, choice: "Choice[C]", args: Arguments) -> list[Launch]:
        """Allocate only with `scratch`, and read no tensor's data: the launch cache replays the result."""


@dataclass(frozen=True)
class Choice(Generic[C]):
    """A kernel and a config for a problem."""

    kernel: Kernel[C]
    config: C
    source: str  # "explicit", "tuned" (the user's table), "shipped" or "default"
    problem: Problem
    gpu: Gpu
    passed_over: dict[str, str] = field(default_factory=dict)  # the other kernels' names, each with the reason
    near: bool = False  # whether the config is a table's entry for another bucket than the problem's

    @property
    def spec(self) -> Spec:
        return spec_of(self.problem, self.gpu, self.config.block_m, self.config.block_n, self.kernel.work == "decode")

    def launch(self, function: Any, programs: int, args: tuple[Any, ...], **constants: Any) -> Launch:
        """Return a launch with this choice's `spec`, warps and stages, unless `constants` give others."""
        settings = {name: value for name, value in vars(self.config).items() if name in ("num_warps", "num_stages")}
        # Fusion is Triton's default, but one that the environment can change.
        return Launch(
            function, programs, args, {"spec": self.spec, **settings, "enable_fp_fusion": True} | constants, self
        )
