"""Check arguments. No check reads a value from a GPU, because that would wait for the GPU."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ._experts import QuantizedExperts
from ._format import BLOCK
from ._tensor import QuantizedTensor

# The package has another name, such as "mypkg.nvfp4", when a wheel bundles it.
PACKAGE = __name__.rpartition(".")[0]
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_LARGEST_SCALE = torch.finfo(torch.float32).max


def check_dtype(name: str, dtype: object) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{name} must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")


def check_values(x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch.Tensor, not {type(x).__name__}")
    check_dtype("x", x.dtype)


def check_blocks(shape: Sequence[int]) -> None:
    if not shape or shape[-1] % BLOCK:
        raise ValueError(
            f"the last dimension of x must be a multiple of {BLOCK}, but its shape is {tuple(shape)}: "
            "pad it with zeros"
        )


def check_scale_value(scale: float) -> None:
    if not _SMALLEST_SCALE <= scale <= _LARGEST_SCALE:
        raise ValueError(
            f"global_scale must be a positive, finite and normal float32, not {scale}: "
            "leave it out to have it computed"
        )


def check_scale_tensor(scale: Tensor, x: Tensor) -> None:
    if scale.dtype != torch.float32 or scale.ndim or scale.device != x.device:
        raise ValueError(f"global_scale must be a float32 tensor of shape () on {x.device}")


def as_quantized(name: str, given: object) -> QuantizedTensor:
    """Return the argument, or the packed form of a converted layer's `weight`."""
    if isinstance(given, QuantizedTensor):
        return given
    packed = getattr(given, "quantized", None)
    if not isinstance(packed, QuantizedTensor):
        kind = f"{type(given).__module__}.{type(given).__qualname__}"
        raise TypeError(
            f"{name} must be a {PACKAGE}.QuantizedTensor, not {kind}: "
            "make one with quantize, QuantizedTensor.from_state_dict or a from_* function"
        )
    return packed


def check_product(left: Tensor | QuantizedTensor, weight: QuantizedTensor, bias: Tensor | None) -> None:
    """Check the shapes and devices in `left @ weight.T + bias`."""
    shape, packed, device = left.shape, weight.data.shape, left.device
    if len(packed) != 2 or not shape or shape[-1] != packed[1] * 2:
        raise ValueError(
            f"cannot multiply {tuple(shape)} by weights of {tuple(weight.shape)}: "
            "the shapes must be [..., K] and [N, K]"
        )
    if weight.data.device != device:
        raise ValueError(
            f"the input is on {device} and the weights are on {weight.device}: move one with .to()"
        )
    _check_bias(bias, (packed[0],), device)


def check_routed_product(x: Tensor, experts: object, ids: object, bias: object) -> None:
    """Check the types, shapes and devices in `routed_linear`."""
    if not isinstance(experts, QuantizedExperts):
        raise TypeError(
            f"experts must be {PACKAGE}.QuantizedExperts, not {type(experts).__name__}: "
            "make them with quantize_experts or QuantizedExperts.stack"
        )
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
        found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"ids must be a tensor of int64 or int32, such as torch.topk's indices, not {found}")
    (count, rows, packed), shape, routes, device = experts.data.shape, x.shape, ids.shape, x.device
    tokens = routes if len(shape) > len(routes) else routes[:-1]
    if not shape or shape[-1] != packed * 2 or shape[:-1] != tokens:
        raise ValueError(
            f"cannot multiply {tuple(shape)} by experts of {tuple(experts.shape)} with ids of "
            f"{tuple(routes)}: for experts [E, N, K] and ids [..., k], x must be [..., K] or [..., k, K]"
        )
    if not device == experts.data.device == ids.device:
        raise ValueError(
            f"x, experts and ids are on {device}, {experts.device} and {ids.device}: move them with .to()"
        )
    _check_bias(bias, (count, rows), device)


def _check_bias(bias: object, shape: tuple[int, ...], device: torch.device) -> None:
    if bias is not None and (not isinstance(bias, Tensor) or bias.shape != shape or bias.device != device):
        raise ValueError(f"bias must be a tensor of shape {shape} on {device}")


def check_bias_dtype(bias: Tensor | None, dtype: torch.dtype) -> None:
    if bias is not None and bias.dtype != dtype:
        raise TypeError(f"bias is {bias.dtype} and the result is {dtype}: pass bias.to({dtype})")
