"""Breaks an exported program's ops into those that have a rule."""

from functools import cache
from typing import Any

import torch
from torch import fx
from torch._export.utils import _is_preservable_cia_op, _special_op_to_preserve_cia
from torch._ops import OpOverload
from torch.export import ExportedProgram, exported_program


@exported_program._disable_prexisiting_fake_mode
def decomposed(program: ExportedProgram, keep: frozenset[str]) -> ExportedProgram:
    """As `run_decompositions`, which takes most of a small trace to find and override every composite op. Those that
    the graph lacks and that are not kept need none of that: they fall apart by themselves."""
    composite, plain = _tables(keep)
    graphs = (each.graph for each in program.graph_module.modules() if isinstance(each, fx.GraphModule))
    used = {node.target for graph in graphs for node in graph.nodes if isinstance(node.target, OpOverload)}
    overrides = {op: how for op, how in composite.items() if how is _special_op_to_preserve_cia}
    overrides |= {op: composite.get(op, _special_op_to_preserve_cia) for op in used if _is_preservable_cia_op(op)}
    return exported_program._decompose_exported_program(
        program,
        cia_to_decomp=overrides,
        python_decomp_table=dict(plain),
        joint_loss_index=None,
        decompose_custom_triton_ops=False,
    )


@cache
def _tables(keep: frozenset[str]) -> tuple[dict[Any, Any], ...]:
    def kept(overload: Any) -> bool:
        name = overload.__name__
        return name in keep or name.partition(".")[0] in keep

    def or_whole(how: Any) -> Any:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            try:
                return how(*args, **kwargs)
            except (RuntimeError, TypeError, AssertionError):  # some take fewer dtypes or arguments than their op
                return NotImplemented

        return decompose

    table = {op: or_whole(how) for op, how in torch.export.default_decompositions().items() if not kept(op)}
    return exported_program._split_decomp_table_to_cia_and_python_decomp(table)
