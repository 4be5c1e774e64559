"""The format that llmcompressor writes, and our own `save_pretrained`."""

from __future__ import annotations

import torch

from ...._format import BLOCK
from ...._interop import COMPRESSED_INPUT_SCALE, COMPRESSED_TENSORS_KEYS, from_compressed_tensors
from .keys import Keys, weight_key
from .source import Matrices, Nvfp4, unpacked


def read_all(keys: Keys) -> list[Nvfp4]:
    return [_read(keys, stem) for stem in keys.stems(COMPRESSED_TENSORS_KEYS[0])]


def _read(keys: Keys, stem: str) -> Nvfp4:
    names = data, scales, inverse = [stem + name for name in COMPRESSED_TENSORS_KEYS]
    keys.take(stem, names, (COMPRESSED_INPUT_SCALE, "weight_shape"))
    codes, blocks = keys.headers[data], keys.headers[scales]
    shape = unpacked(codes.shape)
    if (codes.dtype, blocks.dtype, blocks.shape) != ("U8", "F8_E4M3", (*shape[:-1], shape[-1] / BLOCK)):
        raise keys.unknown_format(data, scales)
    # A stack has a global scale for each expert, or for each half of one.
    count, is_stack = keys.headers[inverse].shape.numel(), len(shape) == 3
    if count not in ((1, shape[0], 2 * shape[0]) if is_stack else (1,)):
        raise keys.unknown_format(data, inverse)

    def matrices() -> Matrices:
        parts = [torch.unflatten(keys.files[key].flatten(0, -2), 0, (count, -1)) for key in (data, scales)]
        input_scale = keys.input_scale(stem + COMPRESSED_INPUT_SCALE, is_inverted=True)
        for matrix in zip(*parts, keys.files[inverse].flatten(), strict=True):
            yield from_compressed_tensors(dict(zip(names, matrix, strict=True)), stem), input_scale

    return Nvfp4(stem[:-1] if is_stack else weight_key(stem), shape, matrices, is_restacked=is_stack)
