"""The state dict of a model that this package converted."""

from __future__ import annotations

from ...._experts import QuantizedExperts
from ...._stored import STORED_EXTRAS, STORED_FORMAT, STORED_TENSORS, read_extras
from ...._tensor import QuantizedTensor
from .keys import Keys, weight_key
from .source import Matrices, Nvfp4, unpacked


def read_all(keys: Keys) -> list[Nvfp4]:
    return [_read(keys, stem) for stem in keys.stems(STORED_FORMAT)]


def _read(keys: Keys, stem: str) -> Nvfp4:
    keys.take(stem, [stem + name for name in (*STORED_TENSORS, STORED_FORMAT)], STORED_EXTRAS)
    keys.unread.discard(weight_key(stem))
    shape = unpacked(keys.headers[stem + STORED_TENSORS[0]].shape)
    input_scale, input_factors = read_extras(keys.files, stem, shape)

    def matrices() -> Matrices:
        if len(shape) != 3:
            yield QuantizedTensor.from_state_dict(keys.files, stem), input_scale
            return
        for index, expert in enumerate(QuantizedExperts.from_state_dict(keys.files, stem)):
            yield expert, None if input_scale is None else input_scale[index]

    return Nvfp4(weight_key(stem), shape, matrices, input_factors)
