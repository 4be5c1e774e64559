"""Tell whether the operations can run on a device, and if they cannot, why."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ._checks import PACKAGE
from ._operations import launch
from ._operations.tensor_cores import check_device


@dataclass(frozen=True)
class Availability:
    """The answer of `is_available`. It is true or false in a condition, and prints as its reason."""

    available: bool
    reason: str

    def __bool__(self) -> bool:
        return self.available

    def __str__(self) -> str:
        return self.reason


def is_available(
    device: torch.device | str | int | None = None, *, tensor_cores: bool = False
) -> Availability:
    """Tell whether NVFP4 runs on a device, which by default is the current GPU. This never raises.

    With `tensor_cores`, `scaled_mm` must be able to use FP4 tensor cores there. On a GPU that has them, the
    first such call runs a test product and waits for it.

    >>> bool(is_available("cpu")), bool(is_available("cpu", tensor_cores=True))
    (True, False)
    """
    try:
        return Availability(True, _check(device, tensor_cores))
    # The causes include torch, the driver, the loader and cuBLAS, which share no narrower type.
    except Exception as error:
        return Availability(False, str(error))


def _check(device: torch.device | str | int | None, tensor_cores: bool) -> str:
    """Say what runs on the device, or raise the reason why nothing does."""
    kind, index = _kind_and_index(device)
    if kind == "cpu":
        if tensor_cores:
            raise RuntimeError("a CPU has no FP4 tensor cores: ask about a GPU")
        return "NVFP4 runs on the CPU, in plain torch"
    if kind != "cuda":
        raise RuntimeError(f"NVFP4 does not run on {kind} devices: use a CUDA GPU or the CPU")
    index = _visible_gpu(index)
    try:
        launch.plans_for(index)
    except ModuleNotFoundError as error:
        raise RuntimeError(
            f"the kernels of {PACKAGE} were not built ({error}): "
            "install the package with pip, and do not import it from its source folder"
        ) from None
    if tensor_cores:
        check_device(index)
    return f"NVFP4 runs on GPU {index}" + (", with FP4 tensor cores" if tensor_cores else "")


def _kind_and_index(device: torch.device | str | int | None) -> tuple[str, int | None]:
    # torch.device would take a number for any accelerator's, and wraps an index above 127.
    if device is None or isinstance(device, int):
        return "cuda", device
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f'{device!r} is not a device: pass one such as "cuda:0", 0 or "cpu"') from None
    return parsed.type, parsed.index


def _visible_gpu(index: int | None) -> int:
    if not torch.version.cuda:
        raise RuntimeError(f"torch {torch.__version__} was built without CUDA: install a CUDA build of torch")
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"torch {torch.__version__} sees no CUDA device: check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    if index is None:
        return torch.cuda.current_device()
    count = torch.cuda.device_count()
    if not 0 <= index < count:
        raise RuntimeError(f"there is no GPU {index}: the index must be from 0 to {count - 1}")
    return index
