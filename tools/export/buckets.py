"""Joins the kernels of several buckets of sizes into one module, whose `run` chooses among them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hotloop.tasks.dims import Dims
from hotloop.tools.codegen.module import ENTRIES, INDENT, HostFunction, Kernel, KernelLaunch
from hotloop.tools.compiler import Argument, Built


def combine(kernels: Mapping[Dims, Built]) -> Built:
    """The buckets come smallest first. The result's recipe and IR are those of the last."""
    dims, last = list(kernels.items())[-1]
    measured = [Argument("input", dim.axes[0][0]) for dim in dims]
    arguments = tuple(dict.fromkeys([*measured, *(each for built in kernels.values() for each in built.arguments)]))
    parameters = {argument: f"_t{place}" for place, argument in enumerate(arguments)}  # no size starts so
    sizes = [f"{dim.name} = {parameters[own]}.shape[{dim.axes[0][1]}]" for dim, own in zip(dims, measured, strict=True)]

    known: dict[Kernel, Kernel] = {}  # what an earlier bucket has too is written once, under the name it has there
    functions: dict[HostFunction, HostFunction] = {}
    calls: dict[str, list[tuple[Dims, str]]] = {entry: [] for entry in ENTRIES}
    for bucket, built in kernels.items():
        assert built.module
        suffix = "_".join(["_to", *(str(dim.high) for dim in bucket)])
        taken = {kernel.name for kernel in known.values()}
        for kernel in built.module.kernels:
            known.setdefault(kernel, replace(kernel, name=kernel.name + suffix * (kernel.name in taken)))
        for function in built.module.host:
            lines = [replace(x, kernel=known[x.kernel]) if isinstance(x, KernelLaunch) else x for x in function.lines]
            own = HostFunction(function.name + suffix, function.parameters, tuple(lines))
            given = ", ".join(map(parameters.__getitem__, built.arguments))
            calls[function.name].append((bucket, f"{functions.setdefault(own, own).name}({given})"))

    assert last.module
    choosers = [HostFunction(entry, tuple(parameters.values()), (*sizes, *_choice(calls[entry]))) for entry in ENTRIES]
    module = replace(last.module, host=(*functions, *choosers))
    return replace(
        last,
        source=module.source,
        module=module,
        arguments=arguments,
        written=tuple(dict.fromkeys(each for built in kernels.values() for each in built.written)),
        fallback_ops=tuple(dict.fromkeys(each for built in kernels.values() for each in built.fallback_ops)),
        library_ops=tuple(dict.fromkeys(each for built in kernels.values() for each in built.library_ops)),
        algebraic=any(built.algebraic for built in kernels.values()),
    )


def _choice(calls: Sequence[tuple[Dims, str]]) -> list[str]:
    """Sizes outside all buckets never come here, so only upper ends are compared."""
    lines = []
    for place, (bucket, call) in enumerate(calls):
        if all(later == call for _, later in calls[place:]):
            break
        lines += [f"if {' and '.join(f'{dim.name} <= {dim.high}' for dim in bucket)}:", f"{INDENT}return {call}"]
    return [*lines, f"return {calls[-1][1]}"]
