"""Packed weights as a table of rows, which can be regrouped without changing a value."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .._experts import QuantizedExperts
from .._layers.packed import Form, Packed
from .._tensor import QuantizedTensor


class Rows(NamedTuple):
    data: Tensor
    scales: Tensor
    """These are linear, and viewed as uint8."""
    global_scale: Tensor
    """Each row has its own here, on the CPU."""
    input_scale: Tensor
    """This is on the CPU too, and is 0 for a row without one."""

    @classmethod
    def of_matrix(cls, matrix: QuantizedTensor, input_scale: Tensor | None) -> Rows:
        matrix = matrix.repack(hi_first=False, layout="linear")
        scalars = (
            matrix.global_scale,
            torch.zeros((), dtype=torch.float32) if input_scale is None else input_scale,
        )
        return cls(
            matrix.data,
            matrix.scales.view(torch.uint8),
            *(each.cpu().expand(len(matrix.data)) for each in scalars),
        )

    @classmethod
    def of_packed(cls, packed: Packed) -> Rows:
        """Return the rows in the order of `packed.form.shape`."""
        form, quantized, input_scale, _ = packed
        if isinstance(quantized, QuantizedTensor):
            return cls.of_matrix(quantized, input_scale)
        input_scales = [None] * len(quantized) if input_scale is None else input_scale.cpu()
        rows = cls.join(map(cls.of_matrix, quantized, input_scales))
        if not packed.has_halves:
            return rows
        return rows.take(form.from_halves(torch.arange(len(rows.data)).view(len(quantized), -1)).flatten())

    @classmethod
    def join(cls, tables: Iterable[Rows]) -> Rows:
        first, *rest = tables
        return cls(*map(torch.cat, zip(first, *rest, strict=True))) if rest else first

    def to(self, device: torch.device | str | int) -> Rows:
        return self._replace(data=self.data.to(device), scales=self.scales.to(device))

    def take(self, numbers: Tensor) -> Rows:
        first = int(numbers[0])
        if torch.equal(numbers, torch.arange(first, first + len(numbers))):
            return Rows(*(part[first : first + len(numbers)] for part in self))
        return Rows(*(part.index_select(0, numbers.to(part.device)) for part in self))

    def has_one_scale(self, numbers: Tensor) -> bool:
        """Tell whether the rows along the last dimension of `numbers` can form a matrix."""
        scales = self.global_scale[numbers]
        return bool((scales == scales[..., :1]).all())

    def matrix(self) -> QuantizedTensor:
        scales, scale = self.scales.view(torch.float8_e4m3fn), self.global_scale[0].to(self.data.device)
        return QuantizedTensor(self.data, scales, scale, hi_first=False, layout="linear")

    def pack(self, numbers: Tensor, form: Form, may_halve: bool) -> Packed | None:
        """Make a parameter of these rows, or return None if a matrix would need two global scales."""
        if may_halve and numbers.shape[1] % 2 == 0 and not self.has_one_scale(numbers):
            numbers = form.to_halves(numbers)
        if not self.has_one_scale(numbers):
            return None
        quantized: QuantizedTensor | QuantizedExperts
        if numbers.ndim == 1:
            quantized = self.take(numbers).matrix()
        else:
            quantized = QuantizedExperts.stack(self.take(each).matrix() for each in numbers)
        input_scale = self.input_scale[numbers].amax(dim=-1)
        if not input_scale.any():
            return Packed(form, quantized)
        # Calibration may have missed some experts.
        return Packed(
            form, quantized, torch.where(input_scale > 0, input_scale, input_scale.max()).to(quantized.device)
        )
