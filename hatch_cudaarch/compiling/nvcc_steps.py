"""Read the steps that `nvcc --dryrun` lists, and work out which must wait for which."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from ..errors import CudaArchError
from ..toolchain.toolkit import read_profile

# With --threads, nvcc lists each step with a redirection of its output.
_THREAD_LOGS = re.compile(r" > .*_stdout 2>.*_stderr\s*$")
_MAKES_MODULE_ID = "--gen_module_id_file"
_MODULE_ID_FILE = "--module_id_file_name"


class Kind(Enum):
    PREPROCESS = auto()
    FRONT_END = auto()
    """cudafe++ on the host side, or cicc for one target."""
    ASSEMBLE = auto()
    HOST_COMPILE = auto()
    OTHER = auto()


@dataclass(eq=False)
class Step:
    command: list[str]
    kind: Kind
    after: list[Step] = field(default_factory=list)
    target: str = ""
    """The target's digits and suffix, such as "90a". This is empty on the host side."""

    @property
    def runs_host_compiler(self) -> bool:
        return self.kind in (Kind.PREPROCESS, Kind.HOST_COMPILE)

    @property
    def output(self) -> str | None:
        return self._value_of("-o")

    @property
    def writes_line_info(self) -> bool:
        return self.kind is Kind.FRONT_END and "-generate-line-info" in self.command

    @property
    def module_id_file(self) -> str | None:
        """The file through which the host and device sides agree on a name for their private symbols."""
        return self._value_of(_MODULE_ID_FILE) if self.kind is Kind.FRONT_END else None

    @property
    def makes_module_id(self) -> bool:
        return _MAKES_MODULE_ID in self.command

    def making_own_module_id(self, file: Path) -> list[str]:
        """Return the command, changed so that it writes a module id to `file` instead of reading one."""
        at = self.command.index(_MODULE_ID_FILE)
        return [*self.command[:at], _MAKES_MODULE_ID, _MODULE_ID_FILE, str(file), *self.command[at + 2 :]]

    def _value_of(self, option: str) -> str | None:
        return self.command[self.command.index(option) + 1] if option in self.command else None


def read_steps(dryrun: str) -> list[Step]:
    commands = _commands(dryrun)
    # nvcc preprocesses with the host compiler, so that is the program that gets -E.
    host_compiler = next((command[0] for command in commands if "-E" in command), None)
    steps: list[Step] = []
    producers: dict[str | None, Step] = {}
    barrier: list[Step] = []
    for command in commands:
        step = Step(command, _kind(command, host_compiler))
        if step.kind in (Kind.PREPROCESS, Kind.FRONT_END, Kind.ASSEMBLE):
            inputs = [producers[argument] for argument in command if argument in producers]
            step.after = [*barrier, *inputs]
            if found := re.search(r" -arch[ =](?:sm|compute)_(\w+)", " ".join(command)):
                for each in (step, *inputs):
                    each.target = found[1]
            producers[step.output] = step
        else:
            # A step that is not known to be independent keeps its place in nvcc's order.
            step.after, barrier = list(steps), [step]
        steps.append(step)
    return steps


def _commands(dryrun: str) -> list[list[str]]:
    profile = read_profile(dryrun)
    commands = []
    for line in re.findall(r"(?m)^#\$ (?!\w+=|rm |-- )(.+)$", dryrun):
        try:
            program, *arguments = shlex.split(_THREAD_LOGS.sub("", line))
        except ValueError:
            raise CudaArchError(
                "nvcc made a command with unbalanced quotes: check nvcc-flags", line
            ) from None
        # cicc is listed as "$CICC_PATH/cicc".
        program = re.sub(r"^\$(\w+)", lambda match: profile.get(match[1], match[0]), program)
        commands.append([program, *arguments])
    return commands


def _kind(command: list[str], host_compiler: str | None) -> Kind:
    if command[0] == host_compiler:
        return Kind.PREPROCESS if "-E" in command else Kind.HOST_COMPILE
    tools = {"cudafe++": Kind.FRONT_END, "cicc": Kind.FRONT_END, "ptxas": Kind.ASSEMBLE}
    return tools.get(Path(command[0]).name, Kind.OTHER)
