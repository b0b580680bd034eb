"""The Triton back end. Grid loops become programs, lanes become tiles, and other loops stay loops."""

from collections.abc import Sequence

from hotloop.tools.codegen import host
from hotloop.tools.codegen.module import CompileUnit, Descriptor, KernelLaunch, Module
from hotloop.tools.codegen.triton import prelude, stacking
from hotloop.tools.codegen.triton.kernel import TritonWriter
from hotloop.tools.ir.program import Program

_DESCRIPTORS = "from triton.tools.tensor_descriptor import TensorDescriptor\n"
_MANY = 16


class TritonModule(Module):
    @property
    def launcher(self) -> str:
        views = [each for kernel in self.kernels for each in kernel.descriptors]
        tma = _DESCRIPTORS * bool(views) + stacking.ON_THE_HOST * any(each.above is not None for each in views)
        return "import torch\nimport triton\nimport triton.language as tl\n" + tma

    def device_code(self) -> dict[str, str]:
        """Of many kernels, the products come last. Candidates that differ only there then have the others at the same
        lines, and share their binaries."""
        found, many = prelude.helpers(self.helpers), len(self.kernels) > _MANY
        for kernel in sorted(self.kernels, key=lambda kernel: many and kernel.multiplies):
            found.update([*kernel.functions, (kernel.name, kernel.text)])
        return found

    def show(self, launch: KernelLaunch) -> str:
        options = (f"{name}={value}" for name, value in launch.kernel.options)
        descriptors = (_descriptor(launch, each) for each in launch.kernel.descriptors)
        arguments = [*launch.tensors, *launch.sizes, *descriptors, *options]
        return f"{launch.kernel.name}[({launch.programs},)]({', '.join(arguments)})"

    def unit(self, file: str = "") -> CompileUnit:
        """Each function is at the line that it has in the file, since that number is part of Triton's cache key."""
        file, code, end, spans = file or self.source, "import triton; import triton.language as tl", 0, {}
        for name, text in self.device_code().items():
            if (start := file.find(text, end)) < 0:  # a name had to make way, so that file compiles when it runs
                return self.unit()
            code += "\n" * file.count("\n", end, start) + text
            end, spans[name] = start + len(text), (len(code) - len(text), len(code))
        kernels = [(each.name, each.signature, dict(each.options)) for each in self.kernels]
        return CompileUnit(code, kernels, [spans[each.name] for each in self.kernels])


def _descriptor(launch: KernelLaunch, view: Descriptor) -> str:
    tensors = [launch.tensors[place] for place in (view.tensor, view.above) if place is not None]
    layout = f"[{', '.join(view.shape)}], [{', '.join(view.strides)}], {list(view.block)}"
    return f"{'_stacked' if tensors[1:] else 'TensorDescriptor'}({', '.join(tensors)}, {layout})"


def generate(program: Program, merged: Sequence[host.Merged] = ()) -> Module:
    """Raises Illegal for a nest that is not in the form Triton needs."""
    return TritonModule(
        host.functions(program, lambda nest, name: TritonWriter(program, nest).launch(name), "cuda", merged)
    )
