"""Joins the kernels of several buckets of sizes into one module, whose `run` chooses among them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hotloop.tasks import TaskError
from hotloop.tasks.dims import Dims
from hotloop.tasks.formats.syntax import tuple_of
from hotloop.tools.codegen.module import INDENT, HostFunction, Kernel
from hotloop.tools.compiler import Argument, Backward, Built

_FORWARDS, _BACKWARDS = ("run_forward", "forward_like"), ("run_backward", "backward_like")


def combine(kernels: Mapping[Dims, Built]) -> Built:
    """The buckets come smallest first. The result's recipe and IR are those of the last."""
    dims, last = list(kernels.items())[-1]
    measured = [Argument("input", dim.axes[0][0]) for dim in dims]
    arguments = tuple(dict.fromkeys([*measured, *(each for built in kernels.values() for each in built.arguments)]))
    parameters = {argument: f"_t{place}" for place, argument in enumerate(arguments)}  # no size starts so
    sizes = [f"{dim.name} = {parameters[own]}.shape[{dim.axes[0][1]}]" for dim, own in zip(dims, measured, strict=True)]
    # A bucket's own first saved tensor has only the sizes that vary inside it, so one with all of them goes before it.
    carrier = f"_t0.new_empty(({', '.join(dim.name for dim in dims)}, 0))"
    carried = [f"{dim.name} = _saved[0].shape[{axis}]" for axis, dim in enumerate(dims)]
    carried.append("_saved = [_saved[1:]]")  # it is handed over, so that each tensor can be freed

    known: dict[Kernel, Kernel] = {}  # what an earlier bucket has too is written once, under the name it has there
    functions: dict[HostFunction, HostFunction] = {}
    calls: dict[str, list[tuple[Dims, list[str]]]] = defaultdict(list)
    backward, results = _one_backward(kernels) if last.backward else (None, {})
    for bucket, built in kernels.items():
        assert built.module
        suffix = "_".join(["_to", *(str(dim.high) for dim in bucket)])
        taken = {kernel.name for kernel in known.values()}
        for kernel in built.module.kernels:
            known.setdefault(kernel, replace(kernel, name=kernel.name + suffix * (kernel.name in taken)))
        for function in built.module.host:
            own = replace(function.with_kernels(known), name=function.name + suffix)
            name = functions.setdefault(own, own).name
            call = f"{name}({', '.join(map(parameters.__getitem__, built.arguments))})"
            if function.name in _FORWARDS:
                body = [f"_outputs, _saved = {call}", f"return _outputs, ({carrier}, *_saved)"]
            elif function.name in _BACKWARDS:
                body = [f"_results = {name}(_saved.pop(), _cotangents)", f"return {results[bucket]}"]
            else:
                body = [f"return {call}"]
            calls[function.name].append((bucket, body))

    choosers = [
        HostFunction(entry, ("_saved", "_cotangents"), (*carried, *_choice(bodies)))
        if entry in _BACKWARDS
        else HostFunction(entry, tuple(parameters.values()), (*sizes, *_choice(bodies)))
        for entry, bodies in sorted(calls.items(), key=lambda each: each[0] != "run")
    ]
    assert last.module
    module = replace(last.module, host=(*functions, *choosers))
    atomic_sums = max(built.features.get("atomic_sums", 0) for built in kernels.values())
    return replace(
        last,
        source=module.source,
        module=module,
        arguments=arguments,
        written=tuple(dict.fromkeys(each for built in kernels.values() for each in built.written)),
        fallback_ops=tuple(dict.fromkeys(each for built in kernels.values() for each in built.fallback_ops)),
        library_ops=tuple(dict.fromkeys(each for built in kernels.values() for each in built.library_ops)),
        algebraic=any(built.algebraic for built in kernels.values()),
        features={**last.features, **({"atomic_sums": atomic_sums} if atomic_sums else {})},
        backward=backward,
    )


def _one_backward(kernels: Mapping[Dims, Built]) -> tuple[Backward, dict[Dims, str]]:
    """And for each bucket, Python for the results that it calls for, over that bucket's own `_results`.

    Two gradients may be one tensor at some sizes only, as when a sum over a batch of one is no sum.
    """
    own = {bucket: built.backward for bucket, built in kernels.items() if built.backward}
    last = list(own.values())[-1]
    kinds = {(each.outputs, frozenset(each.gradients), each.unrelated) for each in own.values()}
    if len(kinds) > 1 or len(own) < len(kernels):
        raise TaskError("which outputs and arguments have gradients depends on the sizes; choose a narrower --dim")
    count = len(last.outputs)
    places = {argument: tuple(each.gradients[argument] for each in own.values()) for argument in last.gradients}
    positions = {(place,) * len(own): place for place in range(count)}  # the cotangents themselves
    for across in sorted(places.values()):
        positions.setdefault(across, len(positions))
    results = {}
    for index, bucket in enumerate(own):
        taken = [across[index] for across in positions][count:]
        results[bucket] = tuple_of(
            f"_cotangents[{place}].clone()"
            if place < count
            else f"_results[{place - count}]" + ".clone()" * (place in taken[:at])
            for at, place in enumerate(taken)
        )
    gradients = {argument: positions[across] for argument, across in places.items()}
    return Backward(last.outputs, gradients, last.unrelated), results


def _choice(calls: Sequence[tuple[Dims, list[str]]]) -> list[str]:
    """Sizes outside all buckets never come here, so only upper ends are compared."""
    lines = []
    for place, (bucket, call) in enumerate(calls):
        if all(later == call for _, later in calls[place:]):
            break
        lines.append(f"if {' and '.join(f'{dim.name} <= {dim.high}' for dim in bucket)}:")
        lines += [INDENT + line for line in call]
    return [*lines, *calls[-1][1]]
