"""NVFP4 for PyTorch, which stores a value in 4.5 bits.

CUDA tensors run the kernels, and CPU tensors run the same arithmetic in `reference`.
"""

from . import reference
from ._experts import QuantizedExperts
from ._format import Layout
from ._interop import (
    from_comfy_kitchen,
    from_compressed_tensors,
    from_torchao,
    to_comfy_kitchen,
    to_compressed_tensors,
    to_torchao,
)
from ._model import ConversionReport, quantize_model
from ._module import Linear
from ._operations.functional import (
    dequantize,
    global_scale,
    linear,
    quantize,
    quantize_experts,
    routed_linear,
    scaled_mm,
)
from ._tensor import QuantizedTensor

__all__ = [
    "ConversionReport",
    "Layout",
    "Linear",
    "QuantizedExperts",
    "QuantizedTensor",
    "dequantize",
    "from_comfy_kitchen",
    "from_compressed_tensors",
    "from_torchao",
    "global_scale",
    "linear",
    "quantize",
    "quantize_experts",
    "quantize_model",
    "reference",
    "routed_linear",
    "scaled_mm",
    "to_comfy_kitchen",
    "to_compressed_tensors",
    "to_torchao",
]
