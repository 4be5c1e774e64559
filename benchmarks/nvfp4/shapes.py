"""The layer shapes of real models, as rows and columns of weights, from their published configs."""

from __future__ import annotations

from typing import NamedTuple

# The choice of kernels is fitted to these models, and not to the others.
TUNED = {
    "Llama 3.2 1B": [(2048, 2048), (8192, 2048), (2048, 8192)],
    "Llama 3.1 8B": [(4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336)],
    "Qwen2.5 32B": [(5120, 5120), (27648, 5120), (5120, 27648)],
    "FLUX.1": [(3072, 3072), (12288, 3072), (3072, 15360)],
}
HELD_OUT = {
    "Qwen3 4B": [(4096, 2560), (9728, 2560), (2560, 9728)],
    "Qwen2.5 7B": [(3584, 3584), (512, 3584), (18944, 3584), (3584, 18944)],
    "Llama 3.3 70B": [(8192, 8192), (1024, 8192), (28672, 8192), (8192, 28672)],
    "LTX-2": [(16384, 4096), (4096, 16384)],
}

ROW_COUNTS = (1, 4, 12, 16, 24, 48, 64, 100, 128, 256, 500, 1000, 4096)
TOKEN_COUNTS = (1, 3, 8, 24, 64, 1000)


class Mixture(NamedTuple):
    experts: int
    per_token: int
    hidden: int
    intermediate: int

    @property
    def layers(self) -> list[tuple[int, int, bool]]:
        """These are gate and up together, then down, which has an input of its own for each expert."""
        return [(2 * self.intermediate, self.hidden, False), (self.hidden, self.intermediate, True)]


TUNED_MIXTURES = {"Qwen3 30B-A3B": Mixture(128, 8, 2048, 768), "Mixtral 8x7B": Mixture(8, 2, 4096, 14336)}
HELD_OUT_MIXTURES = {
    "GLM-4.5-Air": Mixture(128, 8, 4096, 1408),
    "Qwen3-Next 80B-A3B": Mixture(512, 10, 2048, 512),
}
