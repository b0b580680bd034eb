"""A step that stays with PyTorch."""

import ast
from dataclasses import dataclass
from functools import cached_property

ASSUMPTION = "aten._assert_async.default"  # stops the program if data takes another path than the trace did


@dataclass(frozen=True)
class Call:
    """targets = torch.ops.<op>(<arguments>). A target named _ is dropped; `device` is the program's device,
    and `size("seq")` a run-time size. A call with no target is there to raise, and one whose target is an input
    changes it in place. Names that start with _ belong to lambdas among the arguments."""

    targets: tuple[str, ...]
    op: str
    arguments: str

    @property
    def allocates(self) -> bool:
        """Whether its result is sure to be new memory. Other calls may return a view of an argument."""
        return self.op.split(".")[1] in ("mm", "bmm", "addmm", "linear", "convolution")

    @property
    def positional(self) -> list[ast.expr]:
        return next(node.args for node in ast.walk(ast.parse(f"_({self.arguments})")) if isinstance(node, ast.Call))

    @cached_property
    def writes(self) -> frozenset[str]:
        return frozenset(self.targets) - {"_"}

    @cached_property
    def reads(self) -> frozenset[str]:
        names = {node.id for node in ast.walk(ast.parse(f"_({self.arguments})")) if isinstance(node, ast.Name)}
        return frozenset(
            name for name in names - {"torch", "device", "float", "complex", "size"} if not name.startswith("_")
        )
