"""One CUDA toolkit: where its parts are, and whether they fit together."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..arches.model import OLDEST_CUDA
from ..errors import CudaArchError
from ..runtime import Target, Version
from .host import FLAG_VARIABLES, HostCompiler
from .nvidia_wheels import COMPILER_EXTRAS, install_command, installed_folders
from .process import ask, tool_environment

_PROGRAMS = ("nvcc", "cudafe++", "cicc", "ptxas", "fatbinary")
_STATIC_RUNTIME = "libcudart_static.a"
_VERSION_HEADER = "cuda_runtime_api.h"
_HEADERS = ("cuda_runtime.h", _VERSION_HEADER, "crt/host_config.h", "nv/target")


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    origin: str
    full_version: str
    variables: Mapping[str, str]
    """What nvcc sets from its profile. Only these tell its root: the `nvcc` found may be a wrapper."""
    host: HostCompiler

    @property
    def version(self) -> Version:
        return Version.parse(self.full_version)

    @property
    def root(self) -> Path:
        return Path(self.variables["_HERE_"]).parent.resolve()

    @property
    def is_from_pip(self) -> bool:
        return self.root.parent.name == "nvidia"

    @cached_property
    def runtime_root(self) -> Path | None:
        """Where this release's runtime is, if not beside nvcc.

        pip gives an isolated build two folders. With torch's runtime in the first, it drops our pin on
        the runtime, and puts the newest one beside nvcc in the second.
        """
        folders = [self.root / "include", *installed_folders(self.version, "include")]
        matching = [folder.parent for folder in folders if _runtime_in(folder) == self.version]
        return matching[0] if self.is_from_pip and matching and matching[0] != self.root else None

    @cached_property
    def cccl_dirs(self) -> list[Path]:
        """CCCL's headers, if not beside nvcc: torch's requirements put them in the first of those folders."""
        if not self.is_from_pip or (self.root / "include/cccl").is_dir():
            return []
        found = (
            folder for folder in installed_folders(self.version, "include") if (folder / "cccl").is_dir()
        )
        return next(([folder, folder / "cccl"] for folder in found), [])

    @cached_property
    def include_dirs(self) -> list[Path]:
        words = shlex.split(
            " ".join(self.variables.get(name, "") for name in ("INCLUDES", "SYSTEM_INCLUDES"))
        )
        own = [Path(word.removeprefix("-I")).resolve() for word in words if word != "-isystem"]
        return [*([self.runtime_root / "include"] if self.runtime_root else []), *own, *self.cccl_dirs]

    @cached_property
    def library_dirs(self) -> list[Path]:
        """Some profiles name a lib64 that pip's layout calls lib."""
        named = (Path(word.removeprefix("-L")) for word in shlex.split(self.variables.get("LIBRARIES", "")))
        folders = [*([self.runtime_root / "lib"] if self.runtime_root else []), *named, self.root / "lib"]
        return list(
            dict.fromkeys(each.resolve() for each in folders if each.is_dir() and each.name != "stubs")
        )

    @cached_property
    def programs(self) -> dict[str, Path]:
        path = os.pathsep.join(self.variables.get(name, "") for name in ("_HERE_", "CICC_PATH", "PATH"))
        return {name: Path(found) for name in _PROGRAMS if (found := shutil.which(name, path=path))}

    @cached_property
    def code_targets(self) -> set[Target]:
        """What its ptxas lists."""
        names = re.findall(r"'(sm_[0-9]+[af]?)'", ask([self.programs["ptxas"], "--help"]).text)
        return set(map(Target.parse, names))

    @cached_property
    def has_random_seed(self) -> bool:
        return "--frandom-seed" in ask([self.nvcc, "--help"]).text

    @cached_property
    def empty_ptx(self) -> str:
        """cicc has no --version, but signs what it writes."""
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "empty.ii"), Path(folder, "empty.ptx")
            source.touch()
            target = f"compute_{min(self.code_targets).digits}"
            names = ["--orig_src_file_name", "empty.cu", "--orig_src_path_name", "empty.cu"]
            command = [self.programs["cicc"], source, "-o", output, "-arch", target, "-m64", *names]
            ask(command, tool_environment(**self.variables), Path(folder))  # type: ignore[arg-type]
            return output.read_text() if output.exists() else ""

    def header(self, name: str) -> Path | None:
        # A distribution's own package has its headers in /usr/include, and names no folder.
        folders = self.include_dirs or self.host.include_dirs
        return next((folder / name for folder in folders if (folder / name).is_file()), None)

    def check_parts(self) -> None:
        if self.version < OLDEST_CUDA:
            raise CudaArchError(
                f"{self} is too old", f"install CUDA {OLDEST_CUDA} or later, or unset CUDA_HOME"
            )
        missing = [name for name in _PROGRAMS if name not in self.programs]
        missing += [name for name in _HEADERS if not self.header(name)]
        if not self._has_static_runtime():
            missing.append(_STATIC_RUNTIME)
        if missing:
            raise CudaArchError(f"{self} lacks {', '.join(missing)}", self._remedy())
        if others := [
            f"{part} is {found}" for part, found in self._releases().items() if found != str(self.version)
        ]:
            headline = f"the parts of {self} do not match: {', '.join(others)}"
            raise CudaArchError(headline, self._remedy())

    def _has_static_runtime(self) -> bool:
        in_toolkit = any((folder / _STATIC_RUNTIME).is_file() for folder in self.library_dirs)
        return in_toolkit or self.host.find("file", _STATIC_RUNTIME) is not None

    def _releases(self) -> dict[str, str]:
        def release(text: str) -> str:
            return match[1] if (match := re.search(r"release ([0-9]+\.[0-9]+)", text)) else "not working"

        releases = {"ptxas": release(ask([self.programs["ptxas"], "--version"]).text)}
        if self.code_targets:
            releases["nvvm (cicc)"] = release(self.empty_ptx)
        if header := self.header(_VERSION_HEADER):
            releases["the runtime (cudart)"] = str(_runtime_in(header.parent))
        return releases

    def with_supported_host(self) -> Toolkit:
        """With an older host compiler, where the default one is too new and such a one is installed."""
        if not (objection := self._objection_to(self.host)):
            return self
        for host in self.host.older():
            if not self._objection_to(host):
                return replace(self, host=host)
        raise objection

    def _objection_to(self, host: HostCompiler) -> CudaArchError | None:
        """Let the toolkit's own header judge the compiler."""
        options = ["-E", "-x", "c++", "-D__CUDACC__", "-o", os.devnull]
        answer = ask([host.path, *host.flags, *options, str(self.header("crt/host_config.h"))])
        if limit := re.search(r"unsupported \w+ version!.*?(later|less) than ([0-9]+)", answer.text):
            return host.too_new(self.version, int(limit[2]) - (limit[1] == "less"))
        return None

    def _remedy(self) -> str:
        """The command that makes this toolkit whole."""
        if self.is_from_pip:
            return f"run: {install_command(self.version, COMPILER_EXTRAS)}"
        if (self.root / "conda-meta").is_dir():
            return f"run: conda install -c conda-forge cuda-nvcc cuda-version={self.version}"
        package = f"cuda-toolkit-{self.version.major}-{self.version.minor}"
        return f"run `apt install --reinstall {package}`, or unset CUDA_HOME to have pip bring a toolkit"

    def __str__(self) -> str:
        return f"CUDA {self.full_version} at {self.root} ({self.origin})"


def _runtime_in(include_dir: Path) -> Version | None:
    header = include_dir / _VERSION_HEADER
    match = (
        re.search(rb"#define\s+CUDART_VERSION\s+([0-9]+)", header.read_bytes()) if header.is_file() else None
    )
    return Version.from_cuda_number(int(match[1])) if match else None


def read_variables(dryrun: str) -> dict[str, str]:
    return {name: value.strip() for name, value in re.findall(r"^#\$ (\w+)=(.*)$", dryrun, re.MULTILINE)}


def describe_toolkit(nvcc: Path, origin: str, host: HostCompiler) -> Toolkit:
    env = {name: value for name, value in tool_environment().items() if name not in FLAG_VARIABLES}
    answer = ask([nvcc, "--dryrun", "-ccbin", host.path, "-E", "-x", "cu", os.devnull], env)
    variables = read_variables(answer.text)
    numbers = dict(re.findall(r"-D__CUDACC_VER_(MAJOR|MINOR|BUILD)__=([0-9]+)", answer.text))
    if not (answer.ok and len(numbers) == 3 and "_HERE_" in variables):
        raise CudaArchError(
            f"{nvcc} ({origin}) is not a working nvcc", *answer.text.strip().splitlines()[-3:]
        )
    return Toolkit(nvcc, origin, "{MAJOR}.{MINOR}.{BUILD}".format(**numbers), variables, host)
