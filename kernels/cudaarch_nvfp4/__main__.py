"""Check the NVFP4 kernels on a GPU against the reference, and measure their bandwidth."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

import torch

from . import dequantize, global_scale, linear, quantize
from ._operations import launch
from ._self_test import Outcome, conversions, products
from ._self_test.timing import copies_to_exceed_cache, gpu_microseconds


def _bandwidth() -> str:
    shape = (8192, 4096)
    count = copies_to_exceed_cache(shape[0] * shape[1] * 2)
    xs = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(count)]
    qs = [quantize(xs[0]) for _ in range(4 * count)]
    wide, narrow, scale, row = xs[0].nbytes, qs[0].nbytes, qs[0].global_scale, xs[0][:1]
    rates = {
        "copy": 2 * wide / gpu_microseconds(torch.clone, xs),
        "quantize": (wide + narrow) / gpu_microseconds(lambda x: quantize(x, scale), xs),
        "dequantize": (wide + narrow) / gpu_microseconds(dequantize, qs[:count]),
        "global_scale": wide / gpu_microseconds(global_scale, xs),
        "linear": narrow / gpu_microseconds(lambda q: linear(row, q), qs),
    }
    return ", ".join(f"{name} {rate / 1000:.0f}" for name, rate in rates.items())


_CHECKS: dict[str, Callable[[], Outcome]] = {
    "conversion": conversions.check_instructions,
    "reference": conversions.check_equality,
    "search": conversions.check_search,
    "linear": products.check_linear,
    "kernels": products.check_each_kernel,
    "experts": products.check_experts,
    "scaled_mm": products.check_scaled_mm,
}


def _test_current_device() -> bool:
    from ._cudaarch import gpu

    device = torch.cuda.current_device()
    found = gpu(device)
    print(f"GPU {device}: {found.name}, compute capability {found.capability}, torch {torch.__version__}")
    # If the wheel has no code for this GPU, this raises the loader's error once instead of in each check.
    launch.converts_in_hardware()
    torch.manual_seed(0)
    all_passed = True
    for name, check in _CHECKS.items():
        try:
            passed, detail = check()
        except (RuntimeError, ValueError) as error:
            passed, detail = False, str(error)
        print(f"  {'ok' if passed else 'FAIL':<6}{name:<12}{detail}", flush=True)
        all_passed &= passed
    print(f"  {'GB/s':<6}{_bandwidth()}")
    return all_passed


def main(arguments: list[str] | None = None) -> int:
    """Return 0 if all checks pass, and 1 if one fails or none can run. Bad arguments exit with 2."""
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--device", type=int, default=0, metavar="INDEX", help="the GPU to test (default: 0)")
    device = parser.parse_args(arguments).device
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        print(f"no GPU to test: torch {torch.__version__} sees no CUDA device", file=sys.stderr)
        return 1
    if not 0 <= device < count:
        parser.error(f"--device must be from 0 to {count - 1}")
    try:
        with torch.cuda.device(device):
            passed = _test_current_device()
    except RuntimeError as error:
        print(error, file=sys.stderr)
        return 1
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
