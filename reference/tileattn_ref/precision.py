"""The type of the steps that no implementation runs in 16 bits."""

import torch


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
