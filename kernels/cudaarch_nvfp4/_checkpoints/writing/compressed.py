"""Turn a converted model into the tensors of a compressed-tensors checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from ..._interop import COMPRESSED_INPUT_SCALE, to_compressed_tensors
from ..._layers.experts import STORED_PROJECTIONS
from ..._layers.kinds import packed_modules
from ..._layers.packed import Packed
from ..deferred import Deferred, RowMap
from ..rows import Rows
from .config import quantization_config, unquantized_layers

Rearrange = Callable[[dict[str, Tensor]], dict[str, Tensor]]


class _UnstorableError(Exception):
    """The family publishes a packed weight as something other than a linear layer with one global scale."""


@dataclass(eq=False)
class _Parameter:
    """A packed parameter, as the source of deferred tensors."""

    key: str
    packed: Packed

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.packed.form.shape)

    def values(self) -> Tensor:
        raise _UnstorableError

    def deferred(self) -> Tensor:
        return self.packed.form.as_rows(Deferred.of(self, self.packed.form.dtype))

    def matrices(self) -> Iterator[tuple[str, Tensor]]:
        """Yield a stack's experts one by one, under the names that most families use."""
        form, (module, _, name) = self.packed.form, self.key.rpartition(".")
        stack, pieces = Deferred.of(self, form.dtype), STORED_PROJECTIONS[name]
        for index, matrix in enumerate(form.to_halves(stack) if len(pieces) == 2 else stack):
            expert, piece = divmod(index, len(pieces))
            yield f"{module}.{expert}.{pieces[piece]}.weight", matrix


@dataclass
class Checkpoint:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    layers: dict[str, str] = field(default_factory=dict)
    """The name of each NVFP4 layer in the checkpoint, with that of its module in the model."""
    config: dict[str, Any] = field(default_factory=dict)


def compress(model: nn.Module, dense: dict[str, Tensor], rearrange: Rearrange) -> Checkpoint:
    """`rearrange` turns the model's state dict into the family's published one."""
    parameters = [
        _Parameter(f"{prefix}.{name}", module.packed(name))
        for prefix, module in packed_modules(model)
        for name in module.packed_names()
    ]
    for each in parameters:
        if each.packed.input_factors is not None:
            raise ValueError(
                f"compressed-tensors has no place for the pre_quant_scale of {each.key}: "
                "keep the checkpoint that it came from, or save model.state_dict()"
            )
    try:
        return _compress(model, dense, parameters, rearrange)
    except _UnstorableError:
        # transformers also accepts the names and shapes that the model has in memory.
        return _compress(model, dense, parameters, dict)


def _compress(
    model: nn.Module, dense: dict[str, Tensor], parameters: list[_Parameter], rearrange: Rearrange
) -> Checkpoint:
    # Checkpoints hold experts one by one, even for a family that publishes unquantized ones as a stack.
    published = rearrange({each.key: each.deferred() for each in parameters if len(each.shape) == 3}).values()
    stacks = {
        source
        for each in published
        if isinstance(each, Deferred) and each.ndim == 3
        for source in each.sources()
    }
    tensors = rearrange(dense | {each.key: each.deferred() for each in parameters if each not in stacks})
    tensors |= (matrix for each in parameters if each in stacks for matrix in each.matrices())
    matrices = [(key, tensor) for key, tensor in tensors.items() if isinstance(tensor, Deferred)]
    checkpoint = Checkpoint(
        {key: tensor for key, tensor in tensors.items() if not isinstance(tensor, Deferred)}
    )
    ignored = unquantized_layers(model, checkpoint.tensors)

    @lru_cache(1)
    def table_of(*sources: _Parameter) -> Rows:
        return Rows.join(Rows.of_packed(source.packed) for source in sources).to("cpu")

    for key, tensor in sorted(matrices, key=lambda item: item[1].sources()[0].key):
        layer, row_map = key.removesuffix(".weight"), tensor.row_map()
        if row_map is None or layer == key:
            raise _UnstorableError
        rows = _matrix_rows(table_of(*row_map.sources), row_map)
        stored = to_compressed_tensors(rows.matrix(), f"{layer}.")
        if rows.input_scale.any():
            stored[f"{layer}.{COMPRESSED_INPUT_SCALE}"] = rows.input_scale.max().reciprocal().view(1)
        # Each tensor needs memory of its own, or it would be taken for a tied weight.
        checkpoint.tensors |= {name: part.clone() for name, part in stored.items()}
        checkpoint.layers[layer] = tensor.sources()[0].key.rpartition(".")[0]
    checkpoint.config = quantization_config(checkpoint.layers, checkpoint.tensors, ignored)
    return checkpoint


def _matrix_rows(table: Rows, row_map: RowMap) -> Rows:
    # A Conv1D is stored as any other layer, with its blocks along the rows.
    form = row_map.sources[0].packed.form
    numbers = form.as_rows(row_map.numbers) if len(form.shape) == 2 else row_map.numbers
    if numbers.ndim != 2 or numbers.stride(1) or not table.has_one_scale(numbers[:, 0]):
        raise _UnstorableError
    return table.take(numbers[:, 0])
