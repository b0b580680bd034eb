"""What outlives a task: the judge, the compile workers and memory. A batch opens it once in each process."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from hotloop.agents.llm import sources
from hotloop.agents.search.compile_pool import CompilePool
from hotloop.agents.search.machine import choose_device, require_c_compiler, require_sound_caches, usable_cores
from hotloop.agents.search.options import Options
from hotloop.memory.files import StorageError
from hotloop.memory.store import Memory, memory_path
from hotloop.sandbox import SandboxError, choose_runner
from hotloop.tasks import Task, TaskError
from hotloop.tools.judge import Judge, Rival, Trial
from hotloop.tools.judge.judge import check_graphs
from hotloop.tools.target import detect

MOST_COMPILE_WORKERS = 16


class Workbench(ExitStack):
    def __init__(self, options: Options, compile_workers: int | None = None) -> None:
        super().__init__()
        device = choose_device(options.device)
        check_graphs(device, options.cuda_graphs)
        options.refuse_decode()
        require_c_compiler()
        self.target = detect(device)
        path = memory_path(options.memory)
        self.memory = Memory(path) if path else None
        with ExitStack() as stack:
            self._new_judge = partial(Judge, device, sandbox=options.sandbox)
            self.judge = self._new_judge()
            stack.callback(lambda: self.judge.close())
            self.compilers = CompilePool(self.target, compile_workers or min(usable_cores(), MOST_COMPILE_WORKERS))
            stack.callback(self.compilers.close)
            for name, api_base in options.roles().values():
                sources.check(name, api_base)
            if options.critic != "off" and options.critic_model:
                sources.check_critic(options.critic_model, options.api_base)
            if options.model:
                choose_runner(options.sandbox, device)  # find out before paying for code that could not be run
            self.enter_context(stack.pop_all())

    def replace_judge(self) -> None:
        self.judge.close()
        self.judge = self._new_judge()


@contextmanager
def open_trial(
    judge: Judge,
    task: Task,
    options: Options,
    own_kernel: str | None = None,
    meanwhile: Callable[[], object] | None = None,
    rivals: Sequence[Rival] = (),
    compiled_by: float = math.inf,
) -> Iterator[Trial]:
    """Times the baselines, on the terms that the options set.

    Raises StorageError if the disk made one fail, since a speedup over the others would flatter.
    """
    try:
        opening = judge.open(
            task,
            precision=options.precision,
            effort=options.effort,
            seed=options.seed,
            frozen_weights=options.frozen_weights,
            compiled=options.compile_baseline,
            cuda_graphs=options.cuda_graphs,
            own_kernel=own_kernel,
            meanwhile=meanwhile,
            rivals=rivals,
            compiled_by=compiled_by,
        )
    except (TaskError, SandboxError) as error:
        if not isinstance(error, StorageError):
            require_sound_caches(str(error))
        raise
    with opening as trial:
        failed = [entry for entry in trial.baselines.entries if entry.error is None and entry.name != "user"]
        if failure := "\n".join(entry.dropped for entry in failed if entry.dropped):
            require_sound_caches(failure)
        yield trial
