"""A linear layer that also quantizes its input, where FP4 tensor cores make that faster."""

from functools import cache

import torch
from torch import Tensor

from .. import _checks, reference
from .._availability import is_available
from .._tensor import QuantizedTensor
from .._torch_private import can_skip_dispatcher
from . import functional, gradients, matmul, operators, tensor_cores

# With few rows a product's time goes on reading the weights, so quantizing the input would lose accuracy
# and save nothing. This many rows are also a single tile of the input's swizzled scales.
MOST_UNQUANTIZED_ROWS = 128


@cache
def has_tensor_cores(device: torch.device) -> bool:
    """A refusal is remembered too, since reaching it again may take a test product."""
    return bool(is_available(device, tensor_cores=True))


def _multiply(
    x: Tensor, q: QuantizedTensor, bias: Tensor | None, input_scale: Tensor | None, always: bool
) -> Tensor:
    cols = x.shape[-1]
    if x.numel() > MOST_UNQUANTIZED_ROWS * cols and cols % tensor_cores.K_MULTIPLE == 0:
        in_hardware = has_tensor_cores(x.device)
        if in_hardware or always:
            product = tensor_cores.multiply if in_hardware else tensor_cores.emulate
            # In the weights' nibble order the input needs no repacking.
            return product(functional.quantize(x, input_scale, q.hi_first), q, bias, x.dtype)
    return matmul.linear(x, q, bias) if x.is_cuda else reference.linear(x, q, bias)


# The choice is inside the operator, so that a compiled graph does not depend on the rows or the GPU.
@torch.library.custom_op(
    f"{operators.NAMESPACE}::linear_quantizing_inputs", mutates_args=(), device_types=operators.DEVICES
)
def operator(
    x: Tensor,
    bias: Tensor | None,
    data: Tensor,
    scales: Tensor,
    g: Tensor,
    hi_first: bool,
    swizzled: bool,
    input_scale: Tensor | None,
    always: bool,
) -> Tensor:
    q = operators.checked_weights(x, bias, data, scales, g, hi_first, swizzled)
    return _multiply(x, q, bias, input_scale, always).contiguous()


operator.register_fake(operators.fake_linear)
gradients.register_as_linear(operator)


def linear_quantizing_inputs(
    x: Tensor, q: QuantizedTensor, bias: Tensor | None, input_scale: Tensor | None, always: bool
) -> Tensor:
    """Compute `linear`, or for many rows on FP4 tensor cores, `scaled_mm(quantize(x, input_scale), q)`.

    With `always`, a device without those tensor cores emulates them. The gradients are those of `linear`.
    """
    _checks.check_values(x)
    q = _checks.as_quantized("q", q)
    _checks.check_product(x, q, bias)
    x, bias = functional.in_result_type(x, bias)
    # The scale is a constant of the layer, like its weights.
    if input_scale is not None and input_scale.requires_grad:
        input_scale = input_scale.detach()
    if not can_skip_dispatcher(
        x, x.requires_grad or q.requires_grad or (bias is not None and bias.requires_grad)
    ):
        out: Tensor = operator(x, bias, *operators.flatten(q), input_scale, always)
        return out
    return _multiply(x, q, bias, input_scale, always)
