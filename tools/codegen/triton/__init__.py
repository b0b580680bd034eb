"""The Triton back end. Grid loops become programs, lanes become tiles, and other loops stay loops."""

from collections.abc import Sequence

from hotloop.tools.codegen.host import Merged, in_python, kernel_names, parameters, run_function
from hotloop.tools.codegen.triton import grid
from hotloop.tools.codegen.triton.kernel import Kernel
from hotloop.tools.codegen.triton.prelude import helpers_for
from hotloop.tools.ir.program import Nest, Program

_IMPORTS = "import torch\nimport triton\nimport triton.language as tl\n"


def generate(program: Program, merged: Sequence[Merged] = ()) -> str:
    """Raises Illegal for a nest that is not in the form Triton needs."""
    written = {name: Kernel(program, nest) for name, nest in kernel_names(program, merged)}
    kernels = [kernel.source(name) for name, kernel in written.items()]
    kernels += [each.source for each in merged]

    def launch(name: str, nest: Nest) -> str:
        programs = in_python(grid.programs(nest, written[name].needed))
        options = f"num_warps={nest.warps}, enable_fp_fusion=True"
        if any(stmt.checks for stmt in nest.stmts):  # Triton drops assertions unless it is debugging
            options += ", debug=True, sanitize_overflow=False"
        arguments = [*parameters(program, nest), *(size.name for size in program.sizes), options]
        return f"{name}[({programs},)]({', '.join(arguments)})"

    run = run_function(program, launch, "cuda", merged)
    return "\n\n".join([_IMPORTS, *helpers_for("".join(kernels)), *kernels, run])
