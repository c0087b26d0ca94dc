"""The copy of the agent that timers run."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from provision.node import agent_archive, timer
from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource
from provision.shared import disk, loader

_MODE = 0o700
_PROGRAM = """\
#!{python} -ISB
# Written by gpufab.
{importer}
sys.meta_path.insert(0, read_archive({archive!r}) or sys.exit("cannot read {archive}; run `gpufab bootstrap`"))
import provision.node.timer.main
sys.exit(provision.node.timer.main.main(sys.argv[1:]))
"""


@dataclass(frozen=True)
class InstalledAgent(Resource):
    """The running agent's code, compiled ahead, and the program that starts it. Only root can read or write them."""

    program: str = timer.PROGRAM
    archive: str = loader.AGENT_ARCHIVE

    def label(self) -> str:
        return os.path.dirname(self.program)

    def _program_text(self) -> str:
        return _PROGRAM.format(python=sys.executable, importer=loader.IMPORTER, archive=self.archive)

    def read(self, machine: Machine) -> Drift | None:
        if not (os.path.exists(self.program) and os.path.exists(self.archive)):
            return Drift("install the code that timers run")
        is_current = agent_archive.is_current(self.archive) and disk.read(self.program) == self._program_text()
        is_private = all(os.stat(path).st_mode & 0o777 == _MODE for path in (self.program, self.archive))
        return None if is_current and is_private else Drift("update the code that timers run")

    def repair(self, machine: Machine) -> None:
        machine.write(self.archive, agent_archive.with_all_compiled(), _MODE)
        machine.write(self.program, self._program_text(), _MODE)
