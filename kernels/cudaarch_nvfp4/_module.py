"""A linear layer with NVFP4 weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import _checks
from ._format import BLOCK, data_shape, scales_shape
from ._operations.functional import linear, quantize
from ._operations.repeats import Repeats
from ._scales import checked
from ._stored import STORED_FORMAT, STORED_TENSORS
from ._tensor import QuantizedTensor, assemble

_DATA, _SCALES, _GLOBAL_SCALE = STORED_TENSORS
# `Module.to(dtype)` casts every floating-point buffer, so the scales are viewed as integers while it runs.
_INTEGER_VIEWS = {_SCALES: (torch.uint8, torch.float8_e4m3fn), _GLOBAL_SCALE: (torch.int32, torch.float32)}
_checked_weights: Repeats[bool] = Repeats()


class Linear(nn.Module):
    """`nn.Linear` with frozen NVFP4 weights, which it always holds low nibble first and swizzled.

    The constructor makes a layer of zeros for `load_state_dict` to fill. To quantize, use `from_linear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if in_features % BLOCK:
            raise ValueError(f"in_features must be a multiple of {BLOCK}, not {in_features}")
        self.in_features, self.out_features = in_features, out_features
        shape = (out_features, in_features)
        scales = torch.zeros(scales_shape(shape, "swizzled"), dtype=torch.float8_e4m3fn, device=device)
        self.register_buffer(_DATA, torch.zeros(data_shape(shape), dtype=torch.uint8, device=device))
        self.register_buffer(_SCALES, scales)
        self.register_buffer(_GLOBAL_SCALE, torch.ones((), dtype=torch.float32, device=device))
        self.bias: nn.Parameter | None
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(zeros, requires_grad=False) if bias else None)

    @classmethod
    def from_quantized(cls, weight: QuantizedTensor, bias: Tensor | None = None) -> Linear:
        """Make a layer from weights of shape `[out_features, in_features]`. Nothing is requantized."""
        _checks.check_quantized("weight", weight)
        _checks.check_product(weight, weight, bias)
        weight = checked(weight, "weight.scales", "weight.global_scale", is_foreign=False)
        layer = cls(weight.shape[1], weight.shape[0], bias=False, device="meta")
        state = weight.detach().repack(hi_first=False, layout="swizzled").state_dict()
        # Several weights may share a global scale, and loading into one layer must not change another.
        state[_GLOBAL_SCALE] = state[_GLOBAL_SCALE].clone()
        for name in STORED_TENSORS:
            setattr(layer, name, state[name])
        if bias is not None:
            layer.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, requires_grad=False)
        return layer

    @classmethod
    def from_linear(cls, layer: nn.Linear) -> Linear:
        """Make a layer with the quantized weights of `layer`. The two share their bias."""
        return cls.from_quantized(quantize(layer.weight.detach()), layer.bias).train(layer.training)

    @property
    def weight(self) -> QuantizedTensor:
        buffers: dict[str, Any] = self._buffers
        parts = buffers[_DATA], buffers[_SCALES], buffers[_GLOBAL_SCALE]
        key = self.in_features, self.out_features
        if _checked_weights.recall(key, parts):
            return assemble(*parts, False, "swizzled")
        weight = QuantizedTensor(*parts, hi_first=False, layout="swizzled")
        _checked_weights.remember(key, parts, True)
        return weight

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        features = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{features}, bias={self.bias is not None}, NVFP4"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Linear:
        for name, (integer, _) in _INTEGER_VIEWS.items():
            setattr(self, name, self.get_buffer(name).view(integer))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            for name, (_, floating) in _INTEGER_VIEWS.items():
                setattr(self, name, self.get_buffer(name).view(floating))
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + STORED_FORMAT] = self.weight.state_dict()[STORED_FORMAT]

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        if any(prefix + name in state_dict for name in (*STORED_TENSORS, STORED_FORMAT)):
            stored = QuantizedTensor.from_state_dict(state_dict, prefix)
            state_dict = state_dict | stored.repack(hi_first=False, layout="swizzled").state_dict(prefix)
            del state_dict[prefix + STORED_FORMAT]
        super()._load_from_state_dict(state_dict, prefix, *rest)
