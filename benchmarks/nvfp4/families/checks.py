"""Convert, save and load one tiny model, and compare each result with a dense model."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import cudaarch_nvfp4 as nvfp4
import torch
from audit import audit
from building import Tiny
from outputs import describe, largest_error, relative_error, run
from torch import Tensor

FAILED = "FAILED"
_TOLERANCE = 1e-3
# compressed-tensors rounds both the scales and their products to bfloat16.
_BFLOAT16_TOLERANCE = 1e-2
_NOT_OURS = "the library cannot reload it unconverted"


class MismatchError(Exception):
    pass


def packed_keys(model: Any) -> set[str]:
    modules = model.named_modules(remove_duplicate=False)
    return {
        f"{prefix}.{name}" for prefix, module in modules for name in getattr(module, "packed_names", list)()
    }


def weights_of(model: Any) -> dict[str, Tensor]:
    """Return all parameters, with the values of the packed ones."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    for key in packed_keys(model):
        prefix, _, name = key.rpartition(".")
        weights[key] = getattr(model.get_submodule(prefix), name).clone()
    return weights


def _compare_weights(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float) -> None:
    if absent := sorted(expected.keys() - found.keys()):
        raise MismatchError(f"{len(absent)} weights are absent, such as {absent[:3]}")
    errors = {key: relative_error(found[key], expected[key]) for key in expected}
    if wrong := [f"{key} by {error:.2g}" for key, error in errors.items() if error > tolerance]:
        raise MismatchError(f"{len(wrong)} weights differ, such as {wrong[:3]}")


def _is_refusal(error: Exception) -> bool:
    """Tell whether the package itself declined to save, and not a library that it called."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = frame.f_globals["__name__"].startswith(nvfp4.__name__)
    return isinstance(error, ValueError) and is_ours


class Checks:
    """Each check returns its outcome, and raises if the package is at fault."""

    def __init__(self, tiny: Tiny, folder: Path, result: dict[str, Any]) -> None:
        self.model, self.inputs, self.result = tiny.model, tiny.inputs, result
        self.original = copy.deepcopy(tiny.model)
        self.dense_folder, self.packed_folder = folder / "dense", folder / "packed"
        self.is_saved = False

    def run_all(self) -> None:
        if self._record("convert", self.convert) in (FAILED, "nothing to convert"):
            return
        self._record("round trip", self.round_trip)
        self._record("as it is read", self.as_it_is_read)
        # This comes last, since compressed-tensors patches the classes of what it loads.
        if self.is_saved:
            self._record("library's loader", self.library_loader)

    def _record(self, name: str, check: Callable[[], str]) -> str:
        self.result["running"] = name
        try:
            outcome = check()
        except Exception as error:
            outcome = FAILED
            self._note(error)
        self.result["outcomes"][name] = outcome
        return outcome

    def _note(self, error: Exception) -> None:
        self.result["errors"][self.result["running"]] = describe(error)
        self.result["tracebacks"][self.result["running"]] = "".join(traceback.format_exception(error))

    def _compare_outputs(self, found: Any, expected: Any) -> None:
        if self.inputs is not None:
            expected_outputs = run(expected, self.inputs)
            error = largest_error(run(found, self.inputs), expected_outputs)
            if error > _TOLERANCE:
                raise MismatchError(f"the outputs differ by {error:.2g}")

    def _compare_models(self, found: Any, expected: Any) -> None:
        if different := sorted(packed_keys(found) ^ packed_keys(expected)):
            raise MismatchError(f"{len(different)} weights are packed in only one model: {different[:3]}")
        _compare_weights(weights_of(found), weights_of(expected), 1e-6)
        self._compare_outputs(found, expected)

    @cached_property
    def reloaded(self) -> Any:
        """The unconverted model as the library saves and loads it, or None if that changes it."""
        try:
            self.original.save_pretrained(self.dense_folder)
            model = type(self.original).from_pretrained(self.dense_folder)
            self._compare_models(model, self.original)
        except Exception as error:
            self.result["errors"]["unconverted"] = describe(error)
            return None
        return model

    def convert(self) -> str:
        model, inputs = self.model, self.inputs
        report = nvfp4.quantize_model(model, calibration=inputs and (lambda: run(model, inputs)))
        self.result |= {"share": report.share_converted, "audit": audit(self.original, report)}
        if not report.converted:
            return "nothing to convert"
        rounded, weights = copy.deepcopy(self.original), weights_of(model)
        # Rounding to NVFP4 changes normal weights by about a tenth.
        _compare_weights(weights, weights_of(self.original), 0.2)
        if inputs is None:
            return "converts, but was not run"
        for key in packed_keys(model):
            rounded.get_parameter(key).data.copy_(weights[key])
        self._compare_outputs(model, rounded)
        if largest_error(run(rounded, inputs), run(self.original, inputs)) <= _TOLERANCE:
            return "runs, but its output hardly depends on the converted layers"
        return "works"

    def round_trip(self) -> str:
        try:
            self.model.save_pretrained(self.packed_folder)
            self.is_saved = True
            self._compare_models(nvfp4.from_pretrained(self.packed_folder), self.model)
        except Exception as error:
            if not self.is_saved and _is_refusal(error):
                self._note(error)
                return "refused at saving"
            if self.reloaded is None:
                return _NOT_OURS
            raise
        return "works"

    def as_it_is_read(self) -> str:
        if self.reloaded is None:
            return _NOT_OURS
        nvfp4.quantize_model(self.reloaded)
        self._compare_models(nvfp4.from_pretrained(self.dense_folder), self.reloaded)
        return "works"

    def library_loader(self) -> str:
        if self.reloaded is None:
            return _NOT_OURS
        try:
            # compressed-tensors expands weights to bfloat16, so a float32 model would always raise.
            model, found = type(self.original).from_pretrained(
                self.packed_folder, dtype=torch.bfloat16, output_loading_info=True
            )
            self._run_in_bfloat16(model)
        except Exception as error:
            self._note(error)
            return "stopped by our message" if nvfp4.__name__ + "." in str(error) else "raises by itself"
        if missing := sorted(found["missing_keys"]):
            raise MismatchError(f"it loads without {len(missing)} keys, such as {missing[:3]}")
        _compare_weights(weights_of(model), weights_of(self.model), _BFLOAT16_TOLERANCE)
        return "reads right"

    def _run_in_bfloat16(self, model: Any) -> None:
        if self.inputs is None:
            # The hook that expands the weights runs before the missing arguments are noticed.
            with suppress(Exception):
                model()
            return
        floats = {
            name: value.bfloat16()
            for name, value in self.inputs.items()
            if isinstance(value, Tensor) and value.is_floating_point()
        }
        run(model, self.inputs | floats)
