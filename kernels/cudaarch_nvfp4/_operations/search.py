"""Quantize weights more accurately than `quantize` does, by trying several scales for each block."""

import torch
from torch import Tensor

from .. import _checks, reference
from .._tensor import QuantizedTensor
from .._torch_private import can_skip_dispatcher
from . import functional, launch, operators


def _check_weight(weight: object) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a torch.Tensor, not {type(weight).__name__}")
    _checks.check_dtype("weight", weight.dtype)


def _check_importance(importance: object, weight: Tensor) -> None:
    if not isinstance(importance, Tensor) or not importance.is_floating_point():
        found = importance.dtype if isinstance(importance, Tensor) else type(importance).__name__
        raise TypeError(
            f"importance must be a floating-point tensor, not {found}: pass each input's mean square"
        )
    if importance.shape != weight.shape[-1:]:
        raise ValueError(
            f"importance has shape {tuple(importance.shape)}, but weights of {tuple(weight.shape)} need "
            f"({weight.shape[-1]},): pass the mean square of each input feature"
        )
    if importance.is_meta and not weight.is_meta:
        raise ValueError("importance is on the meta device, which holds no values: calibrate on real inputs")


def _search(weight: Tensor, g: Tensor, importance: Tensor | None) -> QuantizedTensor:
    search = launch.quantize_by_search if weight.is_cuda else reference.quantize_by_search
    return search(weight, g, importance)


@torch.library.custom_op(
    f"{operators.NAMESPACE}::quantize_by_search", mutates_args=(), device_types=operators.DEVICES
)
def operator(weight: Tensor, g: Tensor, importance: Tensor | None) -> tuple[Tensor, Tensor]:
    _checks.check_scale_tensor(g, weight)
    q = _search(weight, g, _checked_importance(weight, importance))
    return q.data, q.scales.view(torch.uint8)


@operator.register_fake
def _(weight: Tensor, g: Tensor, importance: Tensor | None) -> tuple[Tensor, Tensor]:
    return operators.fake_quantize(weight, g, hi_first=False, swizzled=True)


def _checked_importance(weight: Tensor, importance: Tensor | None) -> Tensor | None:
    """Check both arguments, and return the importance as the kernel reads it."""
    _check_weight(weight)
    _checks.check_blocks(weight.shape)
    if importance is None:
        return None
    _check_importance(importance, weight)
    return importance.detach().to(weight.device, torch.float32).contiguous()


def search_global_scale(weight: Tensor) -> Tensor:
    """Return the float32 scale that `quantize_by_search` chooses. It never falls as the weights grow."""
    _check_weight(weight)
    return functional.global_scale(weight.detach()) * reference.SEARCH_HEADROOM


def quantize_by_search(
    weight: Tensor, global_scale: Tensor | float | None = None, importance: Tensor | None = None
) -> QuantizedTensor:
    """Convert `weight` to NVFP4, giving each block the scale with the least squared error among several.

    `importance` is `[K]`, and weights each column's error. It should be the mean square of each input of the
    layer. The result is low nibble first and swizzled, and is detached from the autograd graph.

    >>> weight = torch.tensor([4.0, 3.0] * 8)
    >>> functional.dequantize(quantize_by_search(weight))[:2].tolist()
    [4.0, 3.0]
    """
    importance = _checked_importance(weight, importance)
    weight = weight.detach()
    if global_scale is None:
        g = search_global_scale(weight)
    else:
        given = functional.given_scale(
            global_scale.detach() if isinstance(global_scale, Tensor) else global_scale, weight
        )
        g = given if isinstance(given, Tensor) else weight.new_full((), given, dtype=torch.float32)
    if can_skip_dispatcher(weight, wants_gradient=False):
        return _search(weight, g, importance)
    data, scales = operator(weight, g, importance)
    return operators.unflatten(data, scales, g, hi_first=False, swizzled=True)
