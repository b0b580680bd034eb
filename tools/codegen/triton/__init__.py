"""The Triton back end. Grid loops become programs, lanes become tiles, and other loops stay loops."""

from collections.abc import Sequence

from hotloop.tools.codegen.host import Merged, kernel_names, parameters, run_function
from hotloop.tools.codegen.triton.kernel import Kernel
from hotloop.tools.codegen.triton.prelude import helpers_for
from hotloop.tools.ir.program import Nest, Program

_IMPORTS = "import torch\nimport triton\nimport triton.language as tl\n"


def generate(program: Program, merged: Sequence[Merged] = ()) -> str:
    """Raises Illegal for a nest that is not in the form Triton needs."""
    kernels = [Kernel(program, nest).source(name) for name, nest in kernel_names(program, merged)]
    kernels += [each.source for each in merged]

    def launch(name: str, nest: Nest) -> str:
        programs = nest.volume(loop.name for loop in nest.loops if loop.kind == "grid")
        options = f"num_warps={nest.warps}, enable_fp_fusion=True"
        arguments = [*parameters(program, nest), *(size.name for size in program.sizes), options]
        return f"{name}[({programs},)]({', '.join(arguments)})"

    run = run_function(program, launch, "cuda", merged)
    return "\n\n".join([_IMPORTS, *helpers_for("".join(kernels)), *kernels, run])
