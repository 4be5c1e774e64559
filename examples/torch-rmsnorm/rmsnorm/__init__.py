"""RMS normalization as a torch extension."""

import torch

from ._cudaarch import load


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """Normalize the last dimension of a float32 CUDA tensor. It computes no gradient."""
    result: torch.Tensor = load("_ops", device=x.device.index).rms_norm(
        x.contiguous(), weight.contiguous(), eps
    )
    return result
