"""The Triton back end. Grid loops become programs, lanes become tiles, and other loops stay loops."""

from collections.abc import Sequence

from hotloop.tools.codegen import host
from hotloop.tools.codegen.module import CompileUnit, KernelLaunch, Module
from hotloop.tools.codegen.triton import prelude
from hotloop.tools.codegen.triton.kernel import TritonWriter
from hotloop.tools.ir.program import Program

_DESCRIPTORS = "from triton.tools.tensor_descriptor import TensorDescriptor\n"


class TritonModule(Module):
    @property
    def launcher(self) -> str:
        tma = any(kernel.descriptors for kernel in self.kernels)
        return "import torch\nimport triton\nimport triton.language as tl\n" + _DESCRIPTORS * tma

    def device_code(self) -> dict[str, str]:
        found = prelude.helpers(self.helpers)
        for kernel in self.kernels:
            found.update([*kernel.functions, (kernel.name, kernel.text)])
        return found

    def show(self, launch: KernelLaunch) -> str:
        options = (f"{name}={value}" for name, value in launch.kernel.options)
        descriptors = (
            f"TensorDescriptor({launch.tensors[each.tensor]}, [{', '.join(each.shape)}], [{', '.join(each.strides)}], "
            f"{list(each.block)})"
            for each in launch.kernel.descriptors
        )
        arguments = [*launch.tensors, *launch.sizes, *descriptors, *options]
        return f"{launch.kernel.name}[({launch.programs},)]({', '.join(arguments)})"

    def unit(self, file: str = "") -> CompileUnit:
        """Each function is at the line that it has in the file, since that number is part of Triton's cache key."""
        file, code, end = file or self.source, ["import triton; import triton.language as tl"], 0
        for text in self.device_code().values():
            if (start := file.find(text, end)) < 0:  # a name had to make way, so that file compiles when it runs
                return self.unit()
            code += ["\n" * file.count("\n", end, start), text]
            end = start + len(text)
        return CompileUnit("".join(code), [(each.name, each.signature, dict(each.options)) for each in self.kernels])


def generate(program: Program, merged: Sequence[host.Merged] = ()) -> Module:
    """Raises Illegal for a nest that is not in the form Triton needs."""
    return TritonModule(
        host.functions(program, lambda nest, name: TritonWriter(program, nest).launch(name), "cuda", merged)
    )
