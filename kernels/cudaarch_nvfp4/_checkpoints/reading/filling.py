"""Replace a model's deferred parameters with real ones, a layer at a time."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

from ..._layers.experts import DOWN
from ..._layers.kinds import form_of, pack, weight_names
from ..._layers.packed import Packed
from ..._models.conversion import Converter, DeviceLike, check_options
from ..._models.progress import progress
from ..._models.selection import Layer, holders_in, layers_of, obstacle, select
from ..deferred import Deferred
from ..rows import Rows
from ..writing.saving import update_save_methods
from .dialects.source import Nvfp4
from .files import listed
from .stored_weights import StoredWeights


@dataclass(frozen=True)
class Filling:
    """The caller's choices. The last three are for a checkpoint that is not quantized yet."""

    device: DeviceLike
    activations: bool | None
    skip: str | Iterable[str] = ()
    include: str | Iterable[str] | None = None
    lm_head: bool = False

    def __post_init__(self) -> None:
        check_options(self.device, self.activations)

    def check(self, stored: StoredWeights, origin: object) -> None:
        if stored.is_quantized and not stored.has_nvfp4:
            raise ValueError(
                f"{origin} is quantized, but has no NVFP4 layer, and quantizing it again would add to its "
                "error: use an NVFP4 or an unquantized checkpoint of this model"
            )
        if stored.has_nvfp4 and (self.skip or self.include is not None or self.lm_head):
            raise ValueError(
                f"{origin} is NVFP4 already, and is loaded as it is: skip, include and lm_head are only for "
                "an unquantized checkpoint"
            )

    def fill(self, model: nn.Module, stored: StoredWeights) -> None:
        if stored.has_nvfp4:
            self._pack_layers(model)
        else:
            selection = select(model, self.skip, self.include, self.lm_head, Deferred)
            report = Converter(model, _read, self.device, activations=self.activations).convert(selection)
            # The caller gets no report, and would expect a much smaller model.
            if report.share_converted < 0.5 and not self.skip and self.include is None:
                warnings.warn(f"most of this model stays unquantized: {report}", stacklevel=3)
        self._read_the_rest(model)
        update_save_methods(model)

    def _pack_layers(self, model: nn.Module) -> None:
        holders = holders_in(model)
        for layer in progress(
            [each for each in layers_of(model) if not obstacle(each, holders, Deferred)],
            "Reading NVFP4 layers",
            "layer",
        ):
            packed = {
                name: weights for name in weight_names(layer.module) if (weights := self._packed(layer, name))
            }
            if len(packed) == len(weight_names(layer.module)):
                pack(layer.module, packed, self.activations)

    def _packed(self, layer: Layer, name: str) -> Packed | None:
        """Return None unless the parameter consists of whole NVFP4 rows."""
        form = form_of(layer.module, name)
        parameter = form.as_rows(layer.module.get_parameter(name))
        if not isinstance(parameter, Deferred) or not all(
            isinstance(each, Nvfp4) for each in parameter.sources()
        ):
            return None
        row_map = parameter.row_map()
        if row_map is None or row_map.numbers.stride(-1):
            return None
        factors = [source.input_factors for source in row_map.sources if source.input_factors is not None]
        if factors and (len(row_map.sources) > 1 or parameter.ndim == 3):
            return None
        table = Rows.join(source.rows().to(self.device) for source in row_map.sources)
        packed = table.pack(row_map.numbers[..., 0], form, may_halve=parameter.ndim == 3 and name != DOWN)
        return packed._replace(input_factors=factors[0].to(self.device)) if packed and factors else packed

    def _read_the_rest(self, model: nn.Module) -> None:
        named = chain(
            model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
        )
        deferred = [(key, tensor) for key, tensor in named if isinstance(tensor, Deferred)]
        if expanded := [
            key for key, tensor in deferred if any(isinstance(each, Nvfp4) for each in tensor.sources())
        ]:
            warnings.warn(
                f"{listed(expanded)} cannot run on packed weights, and will hold their NVFP4 values in the "
                "model's type",
                stacklevel=4,
            )
        # Tied parameters stay one tensor.
        done: dict[int, Tensor] = {}
        for key, tensor in deferred:
            if id(tensor) not in done:
                values = tensor.read().to(self.device).contiguous()
                done[id(tensor)] = (
                    nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
                )
            assign(model, key, done[id(tensor)])
        model.to(self.device)


def assign(model: nn.Module, key: str, tensor: Tensor) -> None:
    module, _, name = key.rpartition(".")
    setattr(model.get_submodule(module), name, tensor)


def _read(model: nn.Module, key: str, parameter: Tensor) -> Tensor:
    return parameter.read() if isinstance(parameter, Deferred) else parameter.detach()


def default_device(model: nn.Module | None = None) -> torch.device:
    """Return the device that a model is on, or else torch's default."""
    tensors = () if model is None else chain(model.parameters(), model.buffers())
    return next((each.device for each in tensors if not each.is_meta), torch.get_default_device())
