"""Generated code as a value: kernels, their launches, and the Python around those. A back end says how it prints."""

import inspect
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from hotloop.tools.codegen import once

INDENT = "    "
ENTRIES = ("run", "results_like")
TRAINING_ENTRIES = ("run_forward", "forward_like", "run_backward", "backward_like")  # of a program with a backward
BUILTINS = ("IndexError", "complex", "float", "len", "range")  # all that generated Python names


@dataclass(frozen=True)
class Descriptor:
    """A view of one of a kernel's tensors, whose boxes TMA copies."""

    tensor: int  # its place among the launch's
    shape: tuple[str, ...]  # these two are Python
    strides: tuple[str, ...]
    block: tuple[int, ...]
    above: int | None = None  # a second tensor, which makes a first dimension of two with it


@dataclass(frozen=True)
class Kernel:
    """Two that differ only in their names are equal."""

    name: str = field(compare=False)
    head: str  # its text up to the name
    tail: str  # and after it
    helpers: frozenset[str]  # those of the back end's prelude that it calls
    # For Triton: the dtype of each tensor, the bound of each size, and each descriptor's dtype and block.
    signature: tuple[str | int, ...] = ()
    options: tuple[tuple[str, int], ...] = ()  # the keywords of each launch
    checks: bool = False  # for C: it returns whether an index from data was out of range
    functions: tuple[tuple[str, str], ...] = ()  # the name and text of others that it calls
    descriptors: tuple[Descriptor, ...] = ()
    multiplies: bool = False  # on tensor cores

    @property
    def text(self) -> str:
        return f"{self.head}{self.name}{self.tail}"


@dataclass(frozen=True)
class KernelLaunch:
    kernel: Kernel
    tensors: tuple[str, ...]
    sizes: tuple[str, ...] = ()
    programs: str = ""  # Python for the size of a GPU's grid


@dataclass(frozen=True)
class HostFunction:
    """Two that differ only in their names are equal. One among the lines of another is defined there."""

    name: str = field(compare=False)
    parameters: tuple[str, ...]
    lines: "tuple[Line, ...]"

    @property
    def launches(self) -> Iterator[KernelLaunch]:
        for line in self.lines:
            if not isinstance(line, str):
                yield from line.launches if isinstance(line, HostFunction) else [line]

    def with_kernels(self, kernels: Mapping[Kernel, Kernel]) -> "HostFunction":
        def changed(line: Line) -> Line:
            if isinstance(line, KernelLaunch):
                return replace(line, kernel=kernels[line.kernel])
            return line if isinstance(line, str) else line.with_kernels(kernels)

        return replace(self, lines=tuple(map(changed, self.lines)))

    def text(self, show: Callable[[KernelLaunch], str] = str) -> str:
        def shown(line: Line) -> str:
            if isinstance(line, HostFunction):
                return textwrap.indent(line.text(show), INDENT).strip()
            return line if isinstance(line, str) else show(line)

        return f"\n{INDENT}".join([f"def {self.name}({', '.join(self.parameters)}):", *map(shown, self.lines)]) + "\n"


Line = str | KernelLaunch | HostFunction


@dataclass(frozen=True)
class CompileUnit:
    """All that compiling a module's kernels takes, in a form that JSON keeps."""

    code: str
    kernels: Sequence[tuple[str, Sequence[str | int], Mapping[str, int]]] = ()  # names, signatures and options
    spans: Sequence[tuple[int, int]] = ()  # where each kernel's text starts and ends in the code

    def parts(self) -> "list[CompileUnit]":
        """One for each kernel, at the same line, with the functions before it that are no kernels."""
        found, before, last = [], "", 0
        for (start, end), kernel in sorted(zip(self.spans, self.kernels, strict=False)):
            before += self.code[last:start]
            found.append(CompileUnit(before + self.code[start:end], [kernel]))
            before, last = before + "\n" * self.code.count("\n", start, end), end
        return found or [self]


@dataclass(frozen=True)
class Module(ABC):
    host: tuple[HostFunction, ...]

    @cached_property
    def launches(self) -> tuple[KernelLaunch, ...]:
        return tuple(launch for function in self.host for launch in function.launches)

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple({launch.kernel.name: launch.kernel for launch in self.launches}.values())

    @property
    def helpers(self) -> frozenset[str]:
        return frozenset().union(*(kernel.helpers for kernel in self.kernels))

    @property
    def prepares(self) -> bool:
        """Whether it keeps what it makes from frozen weights."""
        return any(isinstance(line, HostFunction) for function in self.host for line in function.lines)

    @property
    def preamble(self) -> str:
        return self._after_imports(self.launcher)

    def _after_imports(self, python: str) -> str:
        if not self.prepares:
            return python
        imports, _, rest = inspect.getsource(once).split("\n\n", 1)[1].partition("import torch\n")
        return f"{imports}{python}{rest}"

    @property
    @abstractmethod
    def launcher(self) -> str:
        """Imports, and any Python that is the same in all of the back end's modules."""

    @abstractmethod
    def device_code(self) -> dict[str, str]:
        """The Python that defines the kernels, by the name of each global."""

    @abstractmethod
    def show(self, launch: KernelLaunch) -> str: ...

    @abstractmethod
    def unit(self, file: str = "") -> CompileUnit:
        """`file` is the text that the kernels will be loaded from, if that is not `source`."""

    @cached_property
    def definitions(self) -> dict[str, str]:
        return self.device_code() | {function.name: function.text(self.show) for function in self.host}

    @cached_property
    def source(self) -> str:
        return "\n\n".join([self.preamble, *self.definitions.values()])

    def for_editing(self) -> str:
        """What a model reads: the source without the parts that are added back to a model's code."""
        return replace(self, host=tuple(each for each in self.host if not each.name.endswith("_like"))).source
