"""Link a library, with the host compiler: nvcc would add an image of its own."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import CudaArchError
from ..variables import words_of
from . import nvidia_wheels
from .dependencies import linked_components, shared_library
from .pool import Pool, at_once
from .process import tool_environment
from .units import Context

# Their file names and the prefix of their symbols. A build machine need have neither them nor a stub.
DRIVER_LIBRARIES = {"cuda": ("libcuda.so.1", "cu[A-Z]"), "nvidia-ml": ("libnvidia-ml.so.1", "nvml[A-Z]")}
_UNDEFINED = re.compile(r"undefined (?:reference to [`']|symbol: )(.*?)'?$", re.MULTILINE)


def installed_dependencies(context: Context) -> dict[Path, str]:
    """Each toolkit library that is linked, and where pip puts it, relative to site-packages."""
    cuda = context.toolkit.version
    return {
        path: f"{nvidia_wheels.folder_of(component, cuda)}/lib/{path.name}"
        for name, component in linked_components(context.library).items()
        if (path := shared_library(name, cuda, context.toolkit))
    }


async def link(context: Context, objects: Sequence[Path], output: Path, pool: Pool) -> None:
    library = context.library
    drivers = [DRIVER_LIBRARIES[name] for name in library.link if name in DRIVER_LIBRARIES]
    stubs = [objects[0].with_name(file_name) for file_name, _ in drivers]
    compiler = [str(context.host.path), *context.host.flags, "-shared"]
    commands = [
        [*compiler, "-x", "c++", os.devnull, f"-Wl,-soname,{stub.name}", "-o", str(stub)] for stub in stubs
    ]
    commands.append([*compiler, *map(str, objects), "-o", str(output), *_flags(context, stubs)])
    async with pool.slot(at_once):
        for command in commands:
            outcome = await pool.execute(command, library.base, tool_environment())
            if outcome.status:
                raise CudaArchError(f"{library.module} does not link", *_complaints(outcome.output))

    # An undefined symbol would otherwise show only when a user loads the library.
    supplied_later = [prefix for _, prefix in drivers] + ([] if library.binding == "c" else ["_?Py"])
    symbols = dict.fromkeys(_UNDEFINED.findall(outcome.output))
    if undefined := [
        name for name in symbols if not any(re.match(prefix, name) for prefix in supplied_later)
    ]:
        raise CudaArchError(
            f"{library.module} uses symbols that nothing defines",
            *undefined[:20],
            "add the file to `sources` or the library to `link`; put a call into an optional part in #ifdef",
        )


def _complaints(output: str) -> list[str]:
    return [line for line in output.splitlines() if not re.search(r"warning: .*undefined|in function", line)][
        -40:
    ]


def _flags(context: Context, stubs: list[Path]) -> list[str]:
    library, toolkit = context.library, context.toolkit
    dependencies = installed_dependencies(context)
    folders = [str(Path(relative).parent) for relative in dependencies.values()]
    to_site = "$ORIGIN" + "/.." * library.module.count(".")
    search_path = [
        f"{to_site}/{folder}"
        for folder in dict.fromkeys(folders + ["torch/lib"] * bool(context.binding.torch))
    ]
    handled = (*DRIVER_LIBRARIES, *nvidia_wheels.LIBRARIES, "cudart")
    static_runtime = ["-lcudart_static", "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,libcudart_static.a"]
    return [
        *(["-fopenmp"] if any("-fopenmp" in flag for flag in library.nvcc_flags) else []),
        # Flags such as -fopenmp, -flto and -fsanitize must reach the link too.
        *(flag for flag in library.cxx_flags if flag.startswith(("-f", "-pthread"))),
        *("-Wl,-z,defs", "-Wl,--warn-unresolved-symbols"),
        # Two copies in one process each keep to their own kernels.
        *(["-Wl,-Bsymbolic"] if library.binding == "c" else []),
        *("-Wl,--no-as-needed", *map(str, stubs), "-Wl,--as-needed"),
        *map(str, [*context.binding.libraries, *dependencies]),
        *words_of("LDFLAGS"),
        *library.link_flags,
        *(f"-L{folder}" for folder in toolkit.library_dirs),
        *(f"-l{name}" for name in library.link if name not in handled),
        *([] if context.binding.torch else static_runtime),
        # nvcc takes gcc for a host compiler, but only g++ links these by itself.
        *([] if "++" in context.host.path.name else ["-lstdc++", "-lm"]),
        *(f"-Wl,-rpath,{folder}" for folder in search_path),
    ]
