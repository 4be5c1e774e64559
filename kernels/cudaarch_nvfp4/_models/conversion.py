"""Convert a model's linear layers and experts to NVFP4, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from .._availability import is_available
from .._checkpoints.writing.saving import update_save_methods
from .._experts import QuantizedExperts
from .._layers import offloading
from .._layers.kinds import form_of, pack, packed_modules, weight_names
from .._layers.packed import Form, Packed
from .._operations.functional import global_scale, quantize
from .._operations.search import quantize_by_search, search_global_scale
from .._tensor import QuantizedTensor
from .calibration import Calibration, Inputs, Observed, observe
from .fused import shared_scales, sibling_groups
from .progress import progress
from .report import ConversionReport, large_dense_tensors, model_bytes
from .selection import Layer, Selection, select

DeviceLike = torch.device | str | int


def check_options(device: DeviceLike | None, activations: object) -> None:
    if activations is not None and not isinstance(activations, bool):
        raise TypeError(f"activations must be True, False or None, not {activations!r}")
    if device is not None and not (availability := is_available(device)):
        raise RuntimeError(f"NVFP4 cannot run on device={device!r}: {availability.reason}")


@dataclass
class Converter:
    """Converts the chosen layers of a model, with one group's dense weights in memory at a time."""

    model: nn.Module
    read: Callable[[nn.Module, str, Tensor], Tensor]
    """This returns the values of the parameter that the model holds under a key."""
    device: DeviceLike | None = None
    search: bool = True
    share_scales: bool = True
    activations: bool | None = None
    observed: Observed = field(default_factory=Observed)

    def convert(self, selection: Selection) -> ConversionReport:
        report = ConversionReport(skipped=selection.skipped, bytes_before=model_bytes(self.model))
        groups = (
            sibling_groups(selection.chosen) if self.share_scales else [[each] for each in selection.chosen]
        )
        try:
            for group in progress(groups, "Converting to NVFP4", "layer"):
                report.bytes_converted += sum(
                    getattr(module, name).nbytes for module, _ in group for name in weight_names(module)
                )
                self._convert_group(group)
        finally:
            update_save_methods(self.model)
        report.converted = [name for layer in selection.chosen for name in layer.names]
        report.bytes_after, report.large_tensors_left = (
            model_bytes(self.model),
            large_dense_tensors(self.model),
        )
        return report

    def _convert_group(self, group: Sequence[Layer]) -> None:
        names = weight_names(group[0].module)
        packed = {name: self._pack(group, name) for name in names}
        for index, (module, layer_names) in enumerate(group):
            pack(module, {name: packed[name][index] for name in names}, self.activations)
            for name in names:
                offloading.release(self.model, f"{layer_names[0]}.{name}")

    def _pack(self, group: Sequence[Layer], name: str) -> list[Packed]:
        """Quantize the parameter `name` of each layer. Experts go to the device one at a time."""
        forms = {module: form_of(module, name) for module, _ in group}
        dense: dict[nn.Module, Iterable[Tensor]] = {}
        for module, names in group:
            key, parameter = f"{names[0]}.{name}", getattr(module, name)
            values = forms[module].as_rows(self.read(self.model, key, parameter))
            device = offloading.place_of(self.model, key, parameter) if self.device is None else self.device
            if not values.is_meta:
                dense[module] = map(methodcaller("to", device), values if values.ndim == 3 else [values])

        matrices: dict[nn.Module, list[QuantizedTensor]] = {module: [] for module in dense}
        choose_scale = search_global_scale if self.search else global_scale
        for expert, weights in enumerate(zip(*dense.values(), strict=True)):
            scales = shared_scales([choose_scale(weight) for weight in weights])
            for module, weight, scale in zip(dense, weights, scales, strict=True):
                matrices[module].append(self._quantize(weight, scale, self.observed.of(module, name, expert)))
        return [
            self._assemble(module, name, form, matrices[module])
            if module in dense
            else Packed.zeros(form, "meta")
            for module, form in forms.items()
        ]

    def _quantize(self, weight: Tensor, scale: Tensor, inputs: Inputs | None) -> QuantizedTensor:
        if not self.search:
            return quantize(weight, scale)
        # compressed-tensors stores 1 / g. A g that is itself a reciprocal comes back with the same bits.
        scale = scale.reciprocal().reciprocal()
        return quantize_by_search(
            weight, scale, None if inputs is None else inputs.importance.to(weight.device)
        )

    def _assemble(self, module: nn.Module, name: str, form: Form, matrices: list[QuantizedTensor]) -> Packed:
        quantized: Any = QuantizedExperts.stack(matrices) if len(form.shape) == 3 else matrices[0]
        seen = [
            each.global_scale
            for expert in range(len(matrices))
            if (each := self.observed.of(module, name, expert))
        ]
        if not self.activations or not seen:
            return Packed(form, quantized)
        # Experts share the largest scale, since calibration may reach one of them seldom or never.
        input_scale = torch.stack(seen).max().to(quantized.device).expand(form.shape[:-2])
        return Packed(form, quantized, input_scale)


def quantize_model(
    model: nn.Module,
    skip: str | Iterable[str] = (),
    *,
    include: str | Iterable[str] | None = None,
    lm_head: bool = False,
    device: DeviceLike | None = None,
    calibration: Calibration | None = None,
    activations: bool | None = None,
    search: bool = True,
    share_scales: bool = True,
) -> ConversionReport:
    """Convert the linear layers and experts of `model` in place, so that memory falls as it goes.

    `skip` and `include` hold names or shell patterns of layers, or of modules around them: `"layers.0"`,
    `"*_proj"`. With `device`, each layer is quantized there and the rest of the model is moved there at the
    end. That way the unquantized model never has to fit on the GPU. `calibration` is some batches of the
    model's inputs, by which the search for each block's scale is weighted. docs/nvfp4-models.md has the rest.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}: of a pipeline, pass one component"
        )
    check_options(device, activations)
    if device is not None and offloading.has_hooks(model):
        raise ValueError(
            "accelerate has placed this model's layers, and each is converted there: leave out device"
        )
    selection = select(model, skip, include, lm_head)
    observed = Observed() if calibration is None else observe(model, selection.chosen, calibration)
    converter = Converter(model, offloading.value_of, device, search, share_scales, activations, observed)
    report = converter.convert(selection)
    if device is not None:
        model.to(device)
    return report


def dequantize_model(model: nn.Module) -> None:
    """Give each NVFP4 layer of `model` its own class again, and frozen parameters with the rounded values."""
    for module in {module for _, module in packed_modules(model)}:
        module.unpack()
    update_save_methods(model)
