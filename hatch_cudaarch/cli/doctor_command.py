from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .. import runtime
from ..arches.request import Request, find_request, parse_request
from ..binary import read_fatbins
from ..build.config import Project, read_config
from ..build.host import HostCompiler, cuda_host
from ..build.selection import Selection, check_driver, explicit_candidate, found_candidates, select
from ..build.toolkit import describe_toolkit
from ..build.torch_install import find_torch
from ..errors import CudaArchError
from ..inspection.coverage import judge
from ..runtime import Version
from .output import Report, table, wrap


def run(options: Namespace) -> Report:
    doctor = _Doctor(options.overlays)
    lines = table(doctor.rows)
    lines += ["", "problems:" if doctor.problems else "no problems found"]
    for headline, details in doctor.problems.items():
        lines += wrap(headline, "  - ", "    ")
        lines += [line for detail in details for line in wrap(detail, "    ", "      ")]
    problems = [{"problem": headline, "remedy": details} for headline, details in doctor.problems.items()]
    return Report({**doctor.data, "problems": problems}, lines, not problems)


class _Doctor:
    """It reasons about a build of the bundled kernels, as a stand-in for any project."""

    def __init__(self, overlays: list[str]) -> None:
        self.rows: list[tuple[str, str]] = []
        self.data: dict[str, Any] = {"host-compiler": None, "toolkits": [], "selected": None, "torch": None}
        self.problems: dict[str, list[str]] = {}
        self._config = read_config({}, Project(Path(), "project", {"project": Path()}), *overlays)
        self._driver = runtime.driver()
        self._gpus()
        host = selection = None
        with self._noting():
            host = cuda_host()
            self.data["host-compiler"] = {"path": str(host.path), "version": host.banner}
        self.rows.append(("compiler", str(host or "none")))
        self._toolkits(host)
        with self._noting():
            selection = select(self._config, self._request())
            self._fit(selection)
        self._torch(selection)

    def _problem(self, headline: str, *details: str) -> None:
        self.problems.setdefault(headline, list(details))

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except CudaArchError as error:
            self._problem(error.headline, *error.details)

    def _gpus(self) -> None:
        driver, visible = self._driver, os.environ.get("CUDA_VISIBLE_DEVICES")
        self.data["driver-cuda"] = driver.cuda and str(driver.cuda)
        self.data["gpus"] = [
            {"device": gpu.device, "name": gpu.name, "capability": gpu.capability} for gpu in driver.gpus
        ]
        self.rows.append(("driver", f"supports CUDA {driver.cuda}" if driver.cuda else "none"))
        for gpu in driver.gpus:
            self.rows.append((f"GPU {gpu.device}", f"{gpu.name}, capability {gpu.capability}"))
            with self._noting():
                self._config.registry.arch(Version.parse(gpu.capability), f" of GPU {gpu.device}, {gpu.name}")
        if not driver.gpus:
            self.rows.append(("GPUs", f"none: {driver.problem}"))
        if visible is not None:
            self.rows.append(("visible", f'only those of CUDA_VISIBLE_DEVICES="{visible}"'))
        if driver.cuda and not driver.gpus:
            remedy = (
                "check that nvidia-smi works" if visible is None else "unset CUDA_VISIBLE_DEVICES, or mend it"
            )
            self._problem(f"there is a driver but no GPU: {driver.problem}", remedy)

    def _toolkits(self, host: HostCompiler | None) -> None:
        candidates = found_candidates()
        with self._noting():
            candidates[:0] = filter(None, [explicit_candidate()])
        found: dict[Path, str] = {}
        for candidate in candidates:
            if host is None:
                found[candidate.nvcc] = f"{candidate.nvcc}, which cannot be asked without a compiler"
                continue
            with self._noting():
                toolkit = describe_toolkit(*candidate, host)
                if toolkit.root not in found:
                    found[toolkit.root] = str(toolkit)
                    entry = {
                        "root": str(toolkit.root),
                        "version": toolkit.full_version,
                        "origin": toolkit.origin,
                    }
                    self.data["toolkits"].append(entry)
                    toolkit.check_parts()
                    toolkit.with_supported_host()
        self.rows += [("toolkit", text) for text in found.values() or ["none"]]

    def _request(self) -> Request:
        request = find_request(self._config.registry)
        if request.source == "default" and not self._driver.gpus:
            self.rows.append(
                ("request", 'none: a build must name its GPUs, as in TORCH_CUDA_ARCH_LIST="9.0;12.1"')
            )
            return parse_request("all", self._config.registry)
        self.rows.append(("request", f'"{request.text}" (from {request.source})'))
        return request

    def _fit(self, selection: Selection) -> None:
        toolkit, supported = selection.toolkit, self._driver.cuda
        self.data["selected"] = {"root": toolkit and str(toolkit.root), "version": str(selection.cuda)}
        self.rows.append(
            ("would use", str(toolkit or f"CUDA {selection.cuda}, which pip brings into the build"))
        )
        if toolkit:
            self.rows.append(("", f"with {toolkit.host}"))
        with self._noting():
            check_driver(selection.cuda, f"CUDA {selection.cuda}")
        compatibility = self._config.registry.compatibility(selection.cuda)
        request = selection.plan.request
        for gpu in self._driver.gpus:
            image = compatibility.best(selection.plan.targets, Version.parse(gpu.capability))
            remedy = f"add {gpu.capability} to {request.source}, or unset it"
            if image is None:
                self._problem(
                    f"the list{request.where} has nothing for GPU {gpu.device} ({gpu.capability})", remedy
                )
            elif image.is_ptx and supported and supported < selection.cuda:
                headline = (
                    f"GPU {gpu.device} would get only PTX from CUDA {selection.cuda}, too new for the driver"
                )
                self._problem(headline, remedy)

    def _torch(self, selection: Selection | None) -> None:
        if not (torch := find_torch()):
            self.rows.append(("torch", "none"))
            return
        self.data["torch"] = {"version": torch.version, "cuda": torch.cuda and str(torch.cuda)}
        self.rows.append(
            ("torch", f"{torch.version}, " + (f"for CUDA {torch.cuda}" if torch.cuda else "CPU-only"))
        )
        if not torch.cuda:
            self._problem(
                f"torch {torch.version} is CPU-only", 'install a CUDA build, which binding = "torch" needs'
            )
            return
        if selection and selection.cuda.major != torch.cuda.major:
            self._problem(
                f"torch is for CUDA {torch.cuda} and the toolkit is CUDA {selection.cuda}",
                f'for binding = "torch", set CUDA_HOME to a CUDA {torch.cuda.major} toolkit',
            )
        if (supported := self._driver.cuda) and supported.major < torch.cuda.major:
            headline = f"torch is for CUDA {torch.cuda} and the driver supports only CUDA {supported}"
            self._problem(headline, f"update the driver, or install a torch for CUDA {supported.major}")
        kernels = torch.root / "lib/libtorch_cuda.so"
        fatbins = read_fatbins(kernels) if self._driver.gpus and kernels.exists() else []
        for gpu in self._driver.gpus if fatbins else []:
            coverage = judge(
                fatbins, Version.parse(gpu.capability), self._config.registry, torch.cuda, supported
            )
            self.rows.append(("", f"{coverage.runs} of its {coverage.total} fatbins run on GPU {gpu.device}"))
            if not coverage.runs:
                headline = f"torch {torch.version} has no code for GPU {gpu.device} ({gpu.capability})"
                self._problem(
                    headline, "install a torch that has: `hatch-cudaarch inspect` tells of any wheel"
                )
