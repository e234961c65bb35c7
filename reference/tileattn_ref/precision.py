"""What keeps the naive versions from rounding away more than they must."""

import torch
from torch import Tensor


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    """The type of the steps that no implementation runs in 16 bits."""
    return torch.promote_types(dtype, torch.float32)


def logsumexp(x: Tensor, dim: int) -> Tensor:
    """PyTorch's own takes its gradient from the rounded result, which fails for a large x."""
    top = x.detach().logsumexp(dim).nan_to_num()
    return top + (x - top.unsqueeze(dim)).logsumexp(dim)
