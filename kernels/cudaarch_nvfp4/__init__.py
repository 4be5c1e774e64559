"""NVFP4 for PyTorch, which stores a value in 4.5 bits.

CUDA tensors run the kernels, and CPU tensors run the same arithmetic in `reference`.
"""

from . import reference
from ._availability import Availability, is_available
from ._checkpoints.reading.into_module import load_checkpoint
from ._checkpoints.reading.pretrained import from_pretrained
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
from ._layers.linear import Linear
from ._models.conversion import dequantize_model, quantize_model
from ._models.report import ConversionReport
from ._operations.functional import (
    dequantize,
    global_scale,
    linear,
    quantize,
    quantize_experts,
    routed_linear,
    scaled_mm,
)
from ._operations.search import quantize_by_search
from ._tensor import QuantizedTensor

__all__ = [
    "Availability",
    "ConversionReport",
    "Layout",
    "Linear",
    "QuantizedExperts",
    "QuantizedTensor",
    "dequantize",
    "dequantize_model",
    "from_comfy_kitchen",
    "from_compressed_tensors",
    "from_pretrained",
    "from_torchao",
    "global_scale",
    "is_available",
    "linear",
    "load_checkpoint",
    "quantize",
    "quantize_by_search",
    "quantize_experts",
    "quantize_model",
    "reference",
    "routed_linear",
    "scaled_mm",
    "to_comfy_kitchen",
    "to_compressed_tensors",
    "to_torchao",
]
