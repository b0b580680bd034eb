"""Puts a program's kernels, the code that builds them, and `run` into one module."""

import ast
import inspect
import platform
import tempfile
from functools import cache

from hotloop.tools.codegen import host
from hotloop.tools.codegen.c import runtime
from hotloop.tools.codegen.c.kernel import Kernel
from hotloop.tools.codegen.c.prelude import helpers_for
from hotloop.tools.codegen.c.reuse import in_place, keep_costly, stage_scans
from hotloop.tools.ir import checks
from hotloop.tools.ir.program import Illegal, Nest, Program
from hotloop.tools.target import Target

_SOURCE = "_C_SOURCE"


def generate(program: Program, target: Target) -> str:
    """The C is the same for every CPU; the machine that runs it compiles it for itself."""
    program = stage_scans(keep_costly(in_place(program)))
    kernels = {name: Kernel(program, nest, name) for name, nest in host.kernel_names(program)}
    functions = [kernel.text for kernel in kernels.values()]
    code = "\n\n".join(["#include <omp.h>\n#include <stdint.h>", *helpers_for("\n".join(functions)), *functions])

    def launch(name: str, nest: Nest) -> str:
        kernel = kernels[name]
        scratch = [f"scratch_bytes={kernel.scratch_bytes}"] if kernel.scratch_bytes else []
        sizes = [f"sizes=({', '.join(size.name for size in program.sizes)},)"] if program.sizes else []
        arguments = [_SOURCE, f'"{kernel.symbol}"', *host.parameters(program, nest), *scratch, *sizes]
        call = f"_launch({', '.join(arguments)})"
        return f'if {call}:\n{host.INDENT * 2}raise IndexError("{checks.MESSAGE}")' if kernel.checks else call

    run = host.run_function(program, launch, target.device)
    if not kernels:
        return f"import torch\n\n\n{run}"
    imports, definitions = _runtime()
    return f"{imports}\n\n{_SOURCE} = r'''\n{code}\n'''\n\n\n{definitions}\n\n{run}"


@cache
def _runtime() -> tuple[str, str]:
    imports, definitions = inspect.getsource(runtime).split("\n\n", 1)[1].split("\n\n\n", 1)
    return imports, definitions


def precompile(source: str, target: Target) -> dict[str, float]:
    """Builds a generated module's C into the cache, without running the module. For another architecture, it only
    checks that the C compiles, with that architecture's gcc.
    """
    assignments = (node for node in ast.parse(source).body if isinstance(node, ast.Assign))
    code = next((ast.literal_eval(node.value) for node in assignments if ast.unparse(node.targets[0]) == _SOURCE), None)
    if code is None:
        return {}
    native = target.arch == platform.machine()
    command = runtime._compile_command() if native else [f"{target.arch}-linux-gnu-gcc", *runtime._FLAGS.split()]
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = (runtime._build(code) if native else None) or runtime._compile(code, command, folder)
            return {"code_bytes": float(library.stat().st_size)}
    except (RuntimeError, OSError) as error:
        raise Illegal(str(error)) from error
