"""The MCP tools. Their docstrings are what the agent reads."""

import asyncio
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from importlib import metadata
from typing import TYPE_CHECKING, Literal

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from hotloop.agents.search.folders import RUNS
from hotloop.agents.search.options import Options
from hotloop.memory.files import storage_errors
from hotloop.sandbox import SandboxError
from hotloop.tasks import TaskError

if TYPE_CHECKING:
    from hotloop.agents.search.workbench import Workbench
    from hotloop.mcp.session import TaskSession

INSTRUCTIONS = """\
hotloop judges kernels for a PyTorch op: right against float64, and faster than the best of eager and torch.compile.
Call load_task, then try_strategies for the compiler's own kernels. Read the best with profile, read_ir and read_source.
Improve on it with apply_moves, or write your own and submit_kernel. Finish with export, and report only its figures.
"""


class Tools:
    """Each public coroutine is a tool."""

    def __init__(self, options: Options) -> None:
        # The agent is the model and keeps the time, so nothing is spent or cut short here.
        self._options = options.unlimited().model_copy(update={"model": None})
        self._thread = ThreadPoolExecutor(1, "tools")  # the judge and its locks belong to one thread
        self._stack = ExitStack()
        self._bench: Workbench | None = None
        self._session: TaskSession | None = None

    async def load_task(
        self,
        task: str,
        inputs: Sequence[str] = (),
        dtype: Literal["fp32", "bf16", "fp16"] | None = None,
        mode: Literal["train", "eval"] | None = None,
    ) -> str:
        """Load the op to optimise in place of the last one, and time its baselines. This can take a minute.

        `task` is a file with Model, get_inputs() and get_init_inputs(); a built-in op, such as rmsnorm; or
        file.py:name, a function or module whose arguments `inputs` describes, like ["x=bf16[8,4096]"].
        The file runs unconfined, as the user's own code.
        """
        return await self._call(lambda: self._load(task, inputs, dtype, mode))

    async def try_strategies(self) -> str:
        """Build and time the compiler's own first kernels for the task, and list them, fastest first."""
        return await self._call(lambda: self._loaded().try_strategies())

    async def read_ir(self, kernel: str | None = None) -> str:
        """The loop program behind a kernel, and the moves that led to it. With no kernel, the task before any move.

        `k.i:32@lane` is a loop of 32 steps that runs as a vector, and each `|` is a level of nesting.
        """
        return await self._call(lambda: self._loaded().read_ir(kernel))

    async def read_source(self, kernel: str) -> str:
        """A kernel's whole file. Edit it, and pass the text to submit_kernel."""
        return await self._call(lambda: self._loaded().read_source(kernel))

    async def profile(self, kernel: str) -> str:
        """A kernel's verdict, time, share of the roofline and traffic; on a GPU, time by launch, and registers."""
        return await self._call(lambda: self._loaded().profile(kernel))

    async def list_moves(self, kernel: str | None = None) -> str:
        """Every kind of move, with examples that apply to a kernel's program, or to the task before any move."""
        return await self._call(lambda: self._loaded().list_moves(kernel))

    async def apply_moves(self, moves: list[str], kernel: str | None = None, library: bool = False) -> str:
        """Transform the program, generate code and time it. A move keeps the meaning, or is refused with the reason.

        Moves look like "Split('y', 'm', 16)". They follow those of `kernel`, if given, and otherwise start from the
        task before any move, where `library` leaves matmuls and convolutions to PyTorch.
        """
        return await self._call(lambda: self._loaded().apply_moves(moves, kernel, library))

    async def submit_kernel(self, source: str) -> str:
        """Have the judge run your own kernel in a sandbox, on every case, and race it against the fastest baseline.

        `source` is a whole Python file that defines `class ModelNew(torch.nn.Module)`, with the reference's
        constructor and forward arguments, and its parameters and buffers under the same names. It may use torch,
        Triton on a GPU, and C built with `cc` in a temporary folder. It has no network and none of the user's files.
        The cases have signed, huge and tiny inputs, outliers, and new weights.
        """
        return await self._call(lambda: self._loaded().submit_kernel(source))

    async def search_memory(self, query: str = "") -> str:
        """The best remembered kernels on this hardware, for tasks whose name or strategy holds `query`.

        With no query: for the loaded task, and those that differ from it only in size. Its own best is timed again.
        """
        return await self._call(lambda: self._loaded().search_memory(query))

    async def export(self) -> str:
        """Certify the fastest kernel in a fresh process. If it wins, write kernel.py and certificate.json."""
        return await self._call(lambda: self._loaded().export())

    def close(self) -> None:
        self._thread.submit(self._stack.close).result()
        self._thread.shutdown()

    def _load(self, spec: str, inputs: Sequence[str], dtype: str | None, mode: str | None) -> str:
        # These take seconds to import, and a client waits only so long for a server to start.
        from hotloop.agents.search.loading import load_guarded
        from hotloop.agents.search.machine import choose_device
        from hotloop.agents.search.workbench import Workbench
        from hotloop.mcp.session import TaskSession

        options = self._options
        device = choose_device(options.device)
        how = options.of_task() | {"dtype": dtype or options.dtype, "mode": mode or options.mode}
        task = load_guarded(spec, device=device, inputs=inputs, **how)
        if self._bench is None:
            self._bench = self._stack.enter_context(Workbench(options))
            self._stack.callback(self._unload)
        self._unload()
        self._session = TaskSession(task, options, self._bench)
        return self._session.describe()

    def _unload(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()

    def _loaded(self) -> "TaskSession":
        if self._session is None:
            raise TaskError("no task is loaded: call load_task first")
        return self._session

    async def _call(self, work: Callable[[], str]) -> str:
        def quietly() -> str:
            with redirect_stdout(sys.stderr), storage_errors(RUNS.absolute()):
                return work()

        try:
            return await asyncio.wrap_future(self._thread.submit(quietly))
        except (TaskError, SandboxError) as error:
            raise ToolError(str(error)) from None
        except Exception:
            raise ToolError(f"a bug in hotloop; try another way:\n{traceback.format_exc(limit=-4)}") from None


def serve(options: Options) -> None:
    """Until stdin closes. Meanwhile the SDK points descriptor 1 at stderr, so no child can write into the protocol."""
    server = MCPServer("hotloop", instructions=INSTRUCTIONS, version=metadata.version("hotloop"), log_level="WARNING")
    tools = Tools(options)
    for name, method in vars(Tools).items():
        if inspect.iscoroutinefunction(method) and not name.startswith("_"):
            server.add_tool(getattr(tools, name), structured_output=False)
    try:
        server.run("stdio")
    finally:
        tools.close()
