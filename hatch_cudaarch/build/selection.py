"""Find the toolkits, and pick the first that can build the plan."""

from __future__ import annotations

import platform
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..arches.request import Request
from ..errors import CudaArchError
from ..runtime import Version, driver
from ..variables import setting, words_of
from . import nvidia_wheels
from .config import Config
from .host import FLAG_VARIABLES, HostCompiler, cuda_host
from .plan import Plan, make_plan
from .toolkit import Toolkit, describe_toolkit
from .torch_install import Torch, require_torch

SYSTEM_NVCC = Path("/usr/local/cuda/bin/nvcc")
_ALLOW_ANY_HOST = "allow-unsupported-compiler"


class Candidate(NamedTuple):
    nvcc: Path
    origin: str


@dataclass(frozen=True)
class Selection:
    plan: Plan
    cuda: Version
    toolkit: Toolkit | None
    """None where pip has yet to bring it."""
    torch: Torch | None
    passed_over: tuple[CudaArchError, ...] = ()

    def describe(self) -> Iterator[str]:
        from_pip = nvidia_wheels.requirement(self.cuda, nvidia_wheels.COMPILER_EXTRAS)
        request = self.plan.request
        yield f'request: "{request.text}" (from {request.source})'
        yield f"toolkit: {self.toolkit or f'none here fits, so pip will bring {from_pip}'}"
        if self.toolkit:
            yield f"compiler: {self.toolkit.host}"
        yield from self.plan.describe()


def check_platform() -> None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise CudaArchError(
            f"building needs Linux on x86_64 or aarch64, and this is {sys.platform} on {platform.machine()}",
            "build there or in WSL, or set HATCH_CUDAARCH_SKIP=1 for a wheel without CUDA code",
        )


def check_driver(cuda: Version, label: str) -> None:
    if (supported := driver().cuda) and supported.major < cuda.major:
        raise CudaArchError(
            f"this machine's driver supports CUDA {supported}, so nothing built with {label} runs here",
            f"update the driver, or set CUDA_HOME to a CUDA {supported.major} toolkit",
        )


def explicit_candidate() -> Candidate | None:
    for variable in ("CUDA_HOME", "CUDA_PATH", "CUDACXX"):
        if not (value := setting(variable)):
            continue
        path = Path(value).expanduser()
        if nvcc := shutil.which(path if variable == "CUDACXX" else path / "bin/nvcc"):
            return Candidate(Path(nvcc).absolute(), variable)
        wanted = "an nvcc" if variable == "CUDACXX" else "the folder that holds bin/nvcc"
        raise CudaArchError(f'there is no nvcc at {variable}="{value}"', f"set it to {wanted}, or unset it")
    return None


def found_candidates() -> list[Candidate]:
    candidates = [Candidate(nvcc, "from pip") for nvcc in nvidia_wheels.installed_compilers()]
    if on_path := shutil.which("nvcc"):
        candidates.append(Candidate(Path(on_path).absolute(), "on PATH"))
    if SYSTEM_NVCC.exists():
        candidates.append(Candidate(SYSTEM_NVCC, "the system's"))
    return candidates


def select(config: Config, request: Request) -> Selection:
    check_platform()
    torch_users = [library.module for library in config.libraries if library.binding == "torch"]
    selector = _Selector(config, request, require_torch(torch_users[0]) if torch_users else None)
    host = cuda_host()
    if explicit := explicit_candidate():
        return selector.use(describe_toolkit(*explicit, host))

    refusals: dict[Path, CudaArchError] = {}
    versions = []
    for candidate in found_candidates():
        place = candidate.nvcc
        try:
            toolkit = describe_toolkit(*candidate, host)
            if (place := toolkit.root) not in refusals:
                versions.append(toolkit.version)
                return selector.use(toolkit)
        except CudaArchError as refusal:
            refusals[place] = refusal
    return selector.from_pip(host, versions, tuple(refusals.values()))


@dataclass
class _Selector:
    config: Config
    request: Request
    torch: Torch | None

    def use(self, toolkit: Toolkit) -> Selection:
        toolkit.check_parts()
        plan = self._plan(toolkit.version, str(toolkit))
        unknown = {target._replace(is_ptx=False) for target in plan.targets} - toolkit.code_targets
        if unknown:
            raise CudaArchError(
                f"{toolkit} lacks {' '.join(map(str, sorted(unknown)))}, whatever the registry says",
                "use a newer toolkit, or mend min-cuda in the registry: see `hatch-cudaarch check`",
            )
        if not self._allows_any_host():
            toolkit = toolkit.with_supported_host()
        return Selection(plan, toolkit.version, toolkit, self.torch)

    def from_pip(
        self, host: HostCompiler, found: list[Version], refusals: tuple[CudaArchError, ...]
    ) -> Selection:
        """The oldest release that will do: its PTX suits the most drivers."""
        releases = self._pip_releases()
        oldest_host = 0 if self._allows_any_host() else min(each.major for each in [host, *host.older()])
        objection = None
        for release in releases:
            try:
                plan = self._plan(release, f"CUDA {release}")
            except CudaArchError:
                continue
            newest = nvidia_wheels.NEWEST_HOSTS.get(release, {}).get(host.family)
            if newest and oldest_host > newest:
                objection = host.too_new(release, newest)
            # A release that is not recorded may not exist, so it is never asked for to suit a compiler.
            elif newest or not objection:
                return Selection(plan, release, None, self.torch, refusals)
        if objection:
            raise objection
        # No release will do. Speak of the one that the user has, or else would have got.
        nearest = next(iter([*found, *releases]), nvidia_wheels.FIRST_WITH_NVCC)
        try:
            self._plan(nearest, f"CUDA {nearest}")
        except CudaArchError as fault:
            refusals = (fault,)
        error = refusals[0]
        if self._request_is_sound():
            advice = "pip has no toolkit that fits: install one (conda-forge has cuda-nvcc) and set CUDA_HOME"
            raise CudaArchError(error.headline, *error.details, advice)
        raise error

    def _allows_any_host(self) -> bool:
        flags = [word for variable in FLAG_VARIABLES for word in words_of(variable)]
        flags += [flag for library in self.config.libraries for flag in library.nvcc_flags]
        return any(flag.lstrip("-") == _ALLOW_ANY_HOST for flag in flags)

    def _pip_releases(self) -> list[Version]:
        # torch pins its own release of the toolkit's wheels, and a second pin must agree with it.
        releases = [self.torch.cuda] if self.torch and self.torch.cuda else self._releases()
        return [release for release in releases if release >= nvidia_wheels.FIRST_WITH_NVCC]

    def _releases(self) -> list[Version]:
        majors = sorted({arch.min_cuda.major for arch in self.config.registry.arches.values()})
        return [Version(major, minor) for major in majors for minor in range(10)]

    def _request_is_sound(self) -> bool:
        try:
            make_plan(self.config, self.request, None)
        except CudaArchError:
            return False
        return True

    def _plan(self, cuda: Version, label: str) -> Plan:
        if str(cuda) not in self.config.cuda:
            raise CudaArchError(f'{label} does not meet cuda = "{self.config.cuda}" of this project')
        if self.torch and self.torch.cuda and self.torch.cuda.major != cuda.major:
            raise CudaArchError(
                f"torch {self.torch.version} is for CUDA {self.torch.cuda}, and the toolkit is {label}",
                f"set CUDA_HOME to a CUDA {self.torch.cuda.major} toolkit, or use a torch for this one",
            )
        if self.request.is_for_this_machine:
            check_driver(cuda, label)
        return make_plan(self.config, self.request, cuda)
