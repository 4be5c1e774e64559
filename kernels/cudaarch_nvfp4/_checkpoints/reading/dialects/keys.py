"""Keep track of which keys of a checkpoint have been understood, so that none is passed over unseen."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable

import torch
from torch import Tensor

from ..files import TensorFiles, listed
from .declarations import COMFY_MARKER, SUPPORTED, Declarations

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
FLOAT8S = ("F8_E4M3", "F8_E5M2")


def weight_key(stem: str) -> str:
    """A stem precedes the names of a layer's scales: "mlp.up_proj.", or for a stack "experts.down_proj_"."""
    return stem[:-1] if stem.endswith("_") else stem + "weight"


def refusal_of(extras: Iterable[str]) -> ValueError:
    return ValueError(f"the checkpoint holds {listed(extras)}, which cannot be applied: {SUPPORTED}")


class Keys:
    def __init__(self, files: TensorFiles, declarations: Declarations, prefix: str) -> None:
        self.files, self.headers, self.declarations = files, files.headers, declarations
        self._sorted = sorted(key for key in files if key.startswith(prefix))
        self.unread = set(self._sorted)

    def stems(self, name: str) -> list[str]:
        """Return the stems that have this tensor, are not read yet, and have no unquantized weight."""
        stems = (key.removesuffix(name) for key in self._sorted if key.endswith(name) and key in self.unread)
        weights = ((stem, self.headers.get(weight_key(stem))) for stem in stems)
        return [stem for stem, weight in weights if weight is None or weight.dtype not in FLOATS]

    def unread_below(self, prefix: str) -> set[str]:
        start, end = (bisect_left(self._sorted, bound) for bound in (prefix, prefix + "\U0010ffff"))
        return self.unread.intersection(self._sorted[start:end])

    def take(self, stem: str, required: Iterable[str], optional: Iterable[str] = ()) -> None:
        """Mark a layer as read. `required` holds whole keys, and `optional` what follows the stem."""
        if missing := [key for key in required if key not in self.files]:
            raise ValueError(
                f"{stem[:-1]} is quantized, but has no {listed(missing)}: the checkpoint is incomplete, or "
                "this layer is neither NVFP4 nor FP8"
            )
        self.unread.difference_update(required, (stem + name for name in (*optional, COMFY_MARKER)))

    def unknown_format(self, *keys: str) -> ValueError:
        found = (f"{key} is {self.headers[key].dtype} {list(self.headers[key].shape)}" for key in keys)
        return ValueError(f"{' and '.join(found)}, which is neither NVFP4 nor FP8: {SUPPORTED}")

    def input_scale(self, key: str, is_inverted: bool) -> Tensor | None:
        if key not in self.files:
            return None
        stored = self.files[key].float().flatten()
        if not (stored >= 0).all():
            raise ValueError(f"{key} is NaN or negative: use an undamaged copy of the checkpoint")
        scales = stored.reciprocal() if is_inverted else stored
        # Tools store 0 or 1 / 0 for a layer that calibration never reached.
        usable = scales[scales.isfinite() & (scales >= torch.finfo(torch.float32).tiny)]
        return usable.max() if len(usable) else None
