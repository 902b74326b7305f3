"""The executables of one stage, in memory and on disk, and what is known of the sizes that it is called with."""

import dataclasses

from onnx_bridge._compile.arguments import Arguments
from onnx_bridge._compile.environment import Environment
from onnx_bridge._compile.executable import Binding, Executable
from onnx_bridge._compile.fingerprints import described, digest
from onnx_bridge._compile.planner import StagePlan
from onnx_bridge._serve.policy import History

MOST_EXECUTABLES = 64  # for each stage; the least recently used goes first


@dataclasses.dataclass
class Statistics:
    """What `explain` reports about a stage. `padding` is the sum over all calls of the share that was padding."""

    calls: int = 0
    compiled: int = 0
    in_background: int = 0
    restored: int = 0
    waited: float = 0
    padding: float = 0


class ExecutableCache:
    """The stage's lock guards it. `executables` is replaced and never changed, so it can be read without that."""

    def __init__(self, plan: StagePlan, environment: Environment) -> None:
        self._plan, self._environment, self._store = plan, environment, environment.store
        self.executables: list[Executable] = []
        self.histories: dict[str, History] = {}  # by the form of the arguments
        if self._store is not None:
            self._digest = digest(described([plan.nodes, plan.inputs, plan.host_inputs, plan.outputs]))
            for metadata, load in self._store.stages(self._digest, MOST_EXECUTABLES):
                self.add(Executable(plan, environment, metadata, load))

    @property
    def is_full(self) -> bool:
        return len(self.executables) >= MOST_EXECUTABLES

    def add(self, executable: Executable) -> None:
        oldest = min(self.executables, key=lambda each: each.last_call) if self.is_full else None
        self.executables = [*(each for each in self.executables if each is not oldest), executable]
        self._environment.note_outputs(self._plan.outputs, executable.metadata)

    def remove(self, executable: Executable) -> None:
        self.executables = [each for each in self.executables if each is not executable]

    def history(self, arguments: Arguments) -> History:
        if (history := self.histories.get(arguments.form)) is None:
            history = self.histories[arguments.form] = History(self._plan, self._environment, arguments)
            for executable in self._alike(arguments):
                history.recall(executable.metadata)
            if len(self.histories) > MOST_EXECUTABLES:
                del self.histories[next(iter(self.histories))]
        return history

    def tightest(self, arguments: Arguments, history: History) -> Binding | None:
        """The executable with the least work that can serve the call. Of two with as much, the more exact."""
        alike = self._alike(arguments)
        for each in sorted(alike, key=lambda each: (bool(each.metadata.capacities), each.metadata.work)):
            if (binding := each.bind(arguments.numbers)) is not None and history.allows(each.metadata, arguments):
                return binding
        return None

    def _alike(self, arguments: Arguments) -> list[Executable]:
        return [each for each in self.executables if each.metadata.form == arguments.form]

    def save(self, executable: Executable) -> None:
        """Like `note_use`, it touches only the disk, and needs no lock."""
        if self._store is not None:
            self._store.save(self._digest, executable.metadata, executable.code)

    def note_use(self, executable: Executable) -> None:
        if self._store is not None:
            self._store.note_use(self._digest, executable.metadata)
