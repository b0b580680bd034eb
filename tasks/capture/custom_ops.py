"""Source that gives another process the ops which a live module calls and torch does not have.

An installed package is imported. Of the user's own op, the code is copied."""

import gc
import inspect
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType, FunctionType
from typing import Any

import torch
from torch._ops import OpOverload

from hotloop.tasks import results
from hotloop.tasks.capture.extract import Extract, closure_of
from hotloop.tasks.capture.program import RESERVED
from hotloop.tasks.capture.rebuild import is_installed_module
from hotloop.tasks.capture.registrations import copies_source
from hotloop.tasks.errors import TaskError
from hotloop.tasks.formats.syntax import SourceFile

_BLANKS = {"int": 0, "SymInt": 0, "float": 0.0, "number": 0, "bool": False, "str": ""}


def copies(ops: Iterable[Any], device: str) -> str:
    """Empty, if all are torch's own."""
    waiting = [op for op in dict.fromkeys(ops) if op.namespace not in ("aten", "prims")]
    if not waiting:
        return ""
    ours = SourceFile(copies_source() + results.helpers("result_class("))
    extract, imports, lines = Extract({*ours.defined(), *RESERVED, "Model"}), list[str](), list[str]()
    for op in waiting:
        kernels = {each: _entered(op, each) for each in dict.fromkeys([device, "cpu"])} if _is_python(op) else {}
        found = {each: kernel for each, kernel in kernels.items() if kernel}
        homes = {kernel.__globals__["__name__"] for kernel in found.values()}
        fake = _entered(op, "meta") if found else None
        if all(map(is_installed_module, homes)):
            homes |= {fake.__globals__["__name__"]} if fake else set()
            imports += [f"import {home}" for home in sorted(homes) if is_installed_module(home)] or _loading(op)
            continue
        try:
            lines += _registration(op, found, fake or _torchs_fake(op), extract)
        except TaskError as error:
            raise TaskError(f"the judge needs a copy of the op {op.name()}, but {error}") from None
        waiting += [each for each in _named_in(extract.source()) if each not in waiting]
    parts = ["\n".join(dict.fromkeys(imports)), *([copies_source(), extract.source(), "\n".join(lines)] * bool(lines))]
    return "\n\n".join(filter(None, parts))


def _registration(op: OpOverload, kernels: dict[str, FunctionType], fake: Any, extract: Extract) -> list[str]:
    name, schema = op.name(), "(" + str(op._schema).partition("(")[2]
    tags = ", ".join(f"torch.Tag.{tag.name}" for tag in op.tags)
    lines = [f"op_copies.define({name!r}, {schema!r}, tags=[{tags}])"]
    if len(set(kernels.values())) == 1:  # it also serves an op that takes no tensor
        kernels = dict.fromkeys(["default"], *set(kernels.values()))
    for device, kernel in kernels.items():
        copied = extract.function(kernel)
        if name in torch._library.triton.triton_ops_to_kernels:  # as triton_op does, so that a launch is direct
            copied = f"torch._library.triton.set_wrap_triton_enabled(False)({copied})"
        lines.append(f"op_copies.impl({name!r}, {device!r}, {copied})")
    if fake or not op._schema.returns:
        copied = extract.function(fake) if fake else "lambda *_, **__: None"
        lines.append(f"op_copies.register_fake({name!r}, {copied})")
    return lines


def _torchs_fake(op: OpOverload) -> Any:
    """One such as torch.empty_like, which enters none of the user's code."""
    if made := torch._library.custom_ops.OPDEFS.get(op.name()):
        return made._abstract_fn
    kernel: Any = torch._library.simple_registry.singleton.find(op.name()).fake_impl.kernel
    is_checked = kernel and getattr(kernel.func, "__module__", "") == "torch.library"
    return closure_of(kernel.func)["func"] if is_checked else kernel and kernel.func


def _named_in(source: str) -> list[OpOverload]:
    """The ops that a copied kernel calls in turn."""
    names = [each for each in re.findall(r"\bops\.(\w+)\.(\w+)", source) if each[0] not in ("aten", "prims")]
    packets = filter(None, (getattr(getattr(torch.ops, namespace), name, None) for namespace, name in names))
    return [getattr(packet, overload) for packet in packets for overload in packet.overloads()]


def _is_python(op: OpOverload) -> bool:
    """Whether Python code computes it. A compiled op may have its fake kernel, or its backward, in Python."""
    prefix = op.name().replace("::", "/") + "/"
    keys = {key.removeprefix(prefix) for key in torch.library._impls if key.startswith(prefix)}
    return any(key in ("", "CPU", "CUDA") or key.startswith("Composite") for key in keys)


def _loading(op: OpOverload) -> list[str]:
    """For an op that is compiled, or whose kernels are all torch's functions."""
    for name, module in list(sys.modules.items()):
        libraries = (each for each in getattr(module, "__dict__", {}).values() if type(each) is torch.library.Library)
        if is_installed_module(name) and any(op.name() in library._op_defs for library in libraries):
            return [f"import {name}"]
    if op._defined_in_python:
        raise TaskError(f"the judge needs a copy of the op {op.name()}; register a Python function as its kernel")
    if re.search(r"registered at \S*(aten/src/ATen|torch/csrc)/", torch._C._dispatch_dump(op.name())):
        return []
    stub = torch._C._dispatch_pystub(op._schema.name, op._schema.overload_name)
    packages = [name for name in (stub[0] if stub else "", op.namespace) if is_installed_module(name)]
    lines = [f"import {name}" for name in packages if name in sys.modules][:1]
    lines = lines or [f"torch.ops.load_library({path!r})" for path in sorted(torch.ops.loaded_libraries)]
    if not lines:
        advice = "put the module in a file that imports it, and name that as file.py:name"
        raise TaskError(f"the judge needs the compiled op {op.name()}, and its package is not known; {advice}")
    return lines


class _Entered(BaseException):
    """Stops an op before any of the user's code has run."""


def _entered(op: OpOverload, device: str) -> FunctionType | None:
    """The function that serves a device. The dispatcher does not tell, so the op is called, and stopped on entry."""
    if device == "cuda" and not torch.cuda.is_available():
        return None
    args = [_blank(each.real_type, device) for each in op._schema.arguments if not each.kwarg_only]
    kwargs = {each.name: _blank(each.real_type, device) for each in op._schema.arguments if each.kwarg_only}
    seen: list[Any] = []

    def stop(frame: FrameType, event: str, _: Any) -> None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_plumbing = package == "torch" or package in sys.stdlib_module_names or "OpCopies" in frame.f_code.co_qualname
        if event == "call" and not is_plumbing and frame.f_code.co_name != "announce_writes":
            seen.extend([frame.f_code, dict(frame.f_locals)])
            raise _Entered

    profiler, collects = sys.getprofile(), gc.isenabled()
    with torch.inference_mode(), suppress(_Entered, Exception):  # there may be no kernel for this device
        gc.disable()  # a finaliser's frame would be taken for the kernel's
        sys.setprofile(stop)
        try:
            op(*args, **kwargs)
        finally:
            sys.setprofile(profiler)
            if collects:
                gc.enable()
    if not seen:
        return None
    code, values = seen
    for function in gc.get_referrers(code):
        if isinstance(function, FunctionType) and _is_plain_call(function, values, len(args), set(kwargs)):
            return function
    raise TaskError(f"the judge needs a copy of the op {op.name()}; register a plain function, not a partial or method")


def _is_plain_call(function: FunctionType, values: dict[str, Any], count: int, keywords: set[str]) -> bool:
    """Whether a frame with these values is a call of this very closure, with nothing but the op's arguments."""
    if is_installed_module(function.__globals__["__name__"]):
        return True
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    further = [each for each in parameters[count:] if each.name not in keywords and "VAR_" not in each.kind.name]
    expected = closure_of(function) | {each.name: each.default for each in further}
    return all(values.get(name) is value for name, value in expected.items())


def _blank(kind: Any, device: str) -> Any:
    if isinstance(kind, torch.OptionalType):
        return _blank(kind.getElementType(), device)
    if isinstance(kind, torch.ListType):
        return [_blank(kind.getElementType(), device)]
    made = {"Tensor": torch.empty(0, device=device), "Device": torch.device(device), "ScalarType": torch.float32}
    return (_BLANKS | made | {"Layout": torch.strided, "MemoryFormat": torch.preserve_format}).get(str(kind))
