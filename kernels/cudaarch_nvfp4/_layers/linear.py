"""Linear layers with NVFP4 weights."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .. import _checks
from .._format import BLOCK
from .._operations.functional import quantize
from .._scales import checked
from .._tensor import QuantizedTensor
from .module import PackedModule
from .packed import Form, Packed


class PackedMatrix(PackedModule):
    """A layer that multiplies by the matrix `weight`, and adds `bias`."""

    @property
    def quantized(self) -> QuantizedTensor:
        """The packed weights, `[out_features, in_features]`, low nibble first and swizzled."""
        matrix = self.packed("weight").quantized
        assert isinstance(matrix, QuantizedTensor)
        return matrix

    def forward(self, input: Tensor) -> Tensor:
        # Looking up `self.bias` would take two calls of __getattr__.
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        return self.packed("weight").multiply(input, bias, self.quantizes_inputs)


class Linear(PackedMatrix, nn.Linear):
    """`nn.Linear` with frozen NVFP4 weights.

    The constructor makes a layer of zeros for `load_state_dict` to fill. To quantize, use `from_linear`.
    """

    unpacked_class = nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        # The constructor of nn.Linear would allocate dense weights.
        nn.Module.__init__(self)
        if in_features % BLOCK:
            raise ValueError(f"in_features must be a multiple of {BLOCK}, not {in_features}")
        self.in_features, self.out_features = in_features, out_features
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.store("weight", Packed.zeros(Form((out_features, in_features), zeros.dtype), device))
        self.register_parameter("bias", nn.Parameter(zeros, requires_grad=False) if bias else None)

    @classmethod
    def from_quantized(
        cls, weight: QuantizedTensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Linear:
        """Make a layer from weights of shape `[out_features, in_features]`. Nothing is requantized.

        `dtype` is the type that `layer.weight` shows. By default it is that of the bias.
        """
        weight = _checks.as_quantized("weight", weight)
        _checks.check_product(weight, weight, bias)
        weight = checked(weight, "weight.scales", "weight.global_scale", is_foreign=False)
        dtype = dtype or (None if bias is None else bias.dtype)
        layer = cls(weight.shape[1], weight.shape[0], bias=False, device="meta", dtype=dtype)
        layer.store("weight", layer.packed("weight")._replace(quantized=weight))
        if bias is not None:
            layer.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, requires_grad=False)
        return layer

    @classmethod
    def from_linear(cls, layer: nn.Linear) -> Linear:
        """Make a layer with the weights of `layer` as `quantize` rounds them. The two share their bias."""
        weight = layer.weight.detach()
        return cls.from_quantized(quantize(weight), layer.bias, weight.dtype).train(layer.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, NVFP4"
