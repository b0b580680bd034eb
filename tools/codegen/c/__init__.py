"""The CPU back end: C with OpenMP and SIMD, inside a Python module that builds and calls it."""

import inspect
import platform
import tempfile
from functools import cache

from hotloop.tools.codegen import host
from hotloop.tools.codegen.c import prelude, runtime
from hotloop.tools.codegen.c.kernel import CWriter
from hotloop.tools.codegen.c.reuse import hoist_from_steps, in_place, keep_costly, stage_scans
from hotloop.tools.codegen.module import INDENT, CompileUnit, KernelLaunch, Module
from hotloop.tools.ir import checks
from hotloop.tools.ir.nest import Illegal, Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.target import Target

_SOURCE = "_C_SOURCE"


class CModule(Module):
    @property
    def launcher(self) -> str:
        return launcher() if self.kernels else "import torch\n"

    def device_code(self) -> dict[str, str]:
        return {_SOURCE: f"{_SOURCE} = r'''{self.unit().code}'''\n"} if self.kernels else {}

    def show(self, launch: KernelLaunch) -> str:
        kernel = launch.kernel
        arguments = [_SOURCE, f'"{kernel.name}"', *launch.tensors, *(f"{key}={n}" for key, n in kernel.options)]
        arguments += [f"sizes=({', '.join(launch.sizes)},)"] if launch.sizes else []
        call = f"_launch({', '.join(arguments)})"
        return f'if {call}:\n{INDENT * 2}raise IndexError("{checks.MESSAGE}")' if kernel.checks else call

    def unit(self, file: str = "") -> CompileUnit:
        return CompileUnit(prelude.helpers(self.helpers) + self._functions() if self.kernels else "")

    def for_editing(self) -> str:
        code = [f"{_SOURCE} = C_HELPERS + r'''{self._functions()}'''\n"] if self.kernels else []
        return self._after_imports("import torch\n") + "\n" + "\n\n".join([*code, self.definitions["run"]])

    def _functions(self) -> str:
        return "".join(f"\n{kernel.text}\n" for kernel in self.kernels)


def generate(program: Program, target: Target) -> Module:
    """The C is the same for every CPU; the machine that runs it compiles it for itself."""
    if any(axis.value.loads for nest in program.nests for axis in nest.derived):
        raise Illegal("ListTiles is only for GPUs")
    program = in_place(program)

    def write(nest: Nest, name: str) -> KernelLaunch:
        return CWriter(*stage_scans(*keep_costly(*hoist_from_steps(program, nest)))).launch(name)

    return CModule(host.functions(program, write, target.device))


@cache
def launcher() -> str:
    """Python that defines `_launch`."""
    return inspect.getsource(runtime).split("\n\n", 1)[1]


def precompile(unit: CompileUnit, target: Target) -> dict[str, float]:
    """Builds C into the cache. For another architecture, it only checks that the C compiles, with that one's gcc."""
    if not unit.code:
        return {}
    native = target.arch == platform.machine()
    command = runtime._compile_command() if native else [f"{target.arch}-linux-gnu-gcc", *runtime._FLAGS.split()]
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = (runtime._build(unit.code) if native else None) or runtime._compile(unit.code, command, folder)
            return {"code_bytes": float(library.stat().st_size)}
    except (RuntimeError, OSError) as error:
        raise Illegal(str(error)) from error
