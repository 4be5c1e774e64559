"""One parameter of a model in NVFP4, with what a checkpoint may store beside it."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._experts import QuantizedExperts
from .._format import data_shape, scales_shape
from .._operations.activations import linear_quantizing_inputs
from .._operations.functional import dequantize, linear, routed_linear
from .._tensor import QuantizedTensor


class Form(NamedTuple):
    """How the model's own code sees a parameter."""

    shape: tuple[int, ...]
    """This is `[N, K]` or `[experts, N, K]`, even if the parameter is transposed."""
    dtype: torch.dtype
    is_transposed: bool = False
    is_interleaved: bool = False
    """Whether the rows of an expert's gate and up projections alternate, instead of filling a half each."""

    @property
    def parameter_shape(self) -> tuple[int, ...]:
        *experts, rows, cols = self.shape
        return (*experts, cols, rows) if self.is_transposed else self.shape

    def as_rows(self, parameter: Tensor) -> Tensor:
        """Turn the parameter into `shape`, or back."""
        return parameter.mT if self.is_transposed else parameter

    def from_halves(self, halves: Tensor, dim: int = 0) -> Tensor:
        """Join gate and up, which alternate along `dim`, into one expert. Their rows come after `dim`."""
        pairs = torch.unflatten(halves, dim, (-1, 2))
        return (pairs.transpose(dim + 1, dim + 2) if self.is_interleaved else pairs).flatten(dim + 1, dim + 2)

    def to_halves(self, stack: Tensor) -> Tensor:
        """Undo `from_halves` along the first dimension."""
        if self.is_interleaved:
            return torch.unflatten(stack, 1, (-1, 2)).transpose(1, 2).flatten(0, 1)
        return torch.unflatten(stack, 1, (2, -1)).flatten(0, 1)


class Packed(NamedTuple):
    form: Form
    quantized: QuantizedTensor | QuantizedExperts
    """If gate and up differ in their global scales, a stack holds each as an expert of its own."""
    input_scale: Tensor | None = None
    """The global scale for quantized inputs, for each matrix of `quantized`."""
    input_factors: Tensor | None = None
    """AWQ multiplies the inputs by these, `[K]`, and has divided the weights by them."""

    @classmethod
    def zeros(cls, form: Form, device: torch.device | str | int | None) -> Packed:
        stack, matrix = form.shape[:-2], form.shape[-2:]
        parts = (
            torch.zeros(data_shape(form.shape), dtype=torch.uint8, device=device),
            torch.zeros(stack + scales_shape(matrix, "swizzled"), dtype=torch.float8_e4m3fn, device=device),
            torch.ones(stack, dtype=torch.float32, device=device),
        )
        if stack:
            return cls(form, QuantizedExperts(*parts))
        return cls(form, QuantizedTensor(*parts, hi_first=False, layout="swizzled"))

    @property
    def has_halves(self) -> bool:
        return self.quantized.data.shape[0] != self.form.shape[0]

    @property
    def fits_form(self) -> bool:
        shape, found = self.form.shape, tuple(self.quantized.shape)
        halved = len(shape) == 3 and found[::2] == (2 * shape[0], shape[2])
        return found == shape or (halved and math.prod(found) == math.prod(shape))

    def values(self) -> Tensor:
        """Return the parameter that would give the same products, in the model's own shape and type."""
        form, quantized = self.form, self.quantized
        if isinstance(quantized, QuantizedExperts):
            values = torch.stack([_dequantize(expert, form.dtype) for expert in quantized])
            if self.has_halves:
                values = form.from_halves(values)
        elif self.input_factors is None:
            values = _dequantize(quantized, form.dtype)
        else:
            values = (dequantize(quantized, torch.float32) * self.input_factors).to(form.dtype)
        return form.as_rows(values)

    def multiply(self, x: Tensor, bias: Tensor | None, quantizes_inputs: bool | None) -> Tensor:
        """Apply a matrix as a linear layer."""
        _, weight, input_scale, input_factors = self
        assert isinstance(weight, QuantizedTensor)
        if input_factors is not None:
            x = (x * input_factors).to(x.dtype)
        if quantizes_inputs or (quantizes_inputs is None and input_scale is not None):
            return linear_quantizing_inputs(x, weight, bias, input_scale, bool(quantizes_inputs))
        return linear(x, weight, bias)

    def route(self, x: Tensor, ids: Tensor, bias: Tensor | None) -> Tensor:
        """Apply a stack as `routed_linear` does. Only gate and up have halves, so `x` is then `[..., K]`."""
        experts = self.quantized
        assert isinstance(experts, QuantizedExperts)
        if not self.has_halves:
            return routed_linear(x, experts, ids, bias)
        both = torch.stack([2 * ids, 2 * ids + 1], dim=-1).flatten(-2)
        bias = None if bias is None else self.form.to_halves(bias)
        return self.form.from_halves(routed_linear(x, experts, both, bias), ids.ndim - 1)


def _dequantize(matrix: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    # A model may be cast to a type that the kernels do not write, such as float64.
    return dequantize(matrix, dtype if dtype.itemsize == 2 else torch.float32).to(dtype)
