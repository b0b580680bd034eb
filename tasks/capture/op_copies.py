"""Stands for torch.library in a copy of the user's code. Tasks and kernels that register ops carry this file.

A process has one op of each name. A copy is registered only where the user's own op is not, and gives way when that
one, or another copy, is defined later.
"""

import functools
from typing import Any

import torch


class OpTable:
    """There is one in a process, whichever file made it. It sees every definition of an op, to take a copy away in
    time. A schema outlives its copy, since handles such as torch.ops.mine.twice would otherwise point to freed memory.
    """

    def __init__(self) -> None:
        self.copies: dict[str, tuple[Any, torch.library.Library]] = {}  # by op: the OpCopies, and its kernels
        self.schemas: dict[str, tuple[Any, torch.library.Library] | None] = {}
        self._retired: list[torch.library.Library] = []  # collecting one would unlist the op that replaced it
        self._define = torch.library.Library.define
        setattr(torch.library.Library, "define", lambda *args, **kwargs: self.define(*args, **kwargs))  # noqa: B010

    def define(self, library: Any, schema: str, alias_analysis: str = "", *, tags: Any = ()) -> str:
        short = schema.partition("(")[0].rpartition("::")[2].strip()
        name = f"{library.ns}::{short}"
        if name not in self.schemas:
            return self._define(library, schema, alias_analysis, tags=tags)
        if name in self.copies:
            owner, kernels = self.copies.pop(name)
            owner.is_replaced = True
            self._retire(kernels)
        wanted = str(torch._C.parse_schema(schema)), {tags} if isinstance(tags, torch.Tag) else set(tags)
        known = self.schemas[name]
        if known is None or known[0] != wanted:
            if known:
                self._retire(known[1])
            fragment = torch.library.Library(library.ns, "FRAGMENT")
            self._define(fragment, schema, alias_analysis, tags=tags)
            self.schemas[name] = wanted, fragment
        return short

    def _retire(self, library: torch.library.Library) -> None:
        library._destroy()
        self._retired.append(library)


class OpCopies:
    """The functions of torch.library that register something. They do nothing for an op that the user's program has."""

    def __init__(self) -> None:
        self.is_replaced = False
        self._libraries: dict[str, Any] = {}  # by op; None where the user's own is registered

    def define(self, qualname: Any, schema: str, *older: str, lib: Any = None, **options: Any) -> Any:
        if isinstance(qualname, OpCopiesLibrary):
            return functools.partial(qualname.impl, qualname.define(schema, *older))
        if self._claim(qualname):
            library = torch.library.Library(qualname.partition("::")[0], "FRAGMENT")
            library.define(qualname.partition("::")[2] + schema, *older, **options)
            self._hold(qualname, library)
            if find_op(qualname)._schema.is_mutable:
                announce = functools.partial(announce_writes, find_op(qualname))
                library.impl(qualname, announce, "ADInplaceOrView", with_keyset=True)
        return None

    def custom_op(self, name: str, fn: Any = None, /, *, maker: str = "custom_op", **options: Any) -> Any:
        if fn is None:
            return lambda function: self.custom_op(name, function, maker=maker, **options)
        if self._claim(name):
            made = getattr(torch.library, maker)(name, fn, **options)
            self._hold(name, made._lib)
            return made
        made = object.__new__(torch.library.CustomOpDef)  # it calls the user's op, and registers nothing
        vars(made).update({each: register_nothing for each in vars(type(made)) if each.startswith("register_")})
        made._namespace, _, made._name = name.partition("::")
        made._opoverload, made._init_fn = find_op(name), fn
        return made

    def triton_op(self, name: str, fn: Any = None, /, **options: Any) -> Any:
        return self.custom_op(name, fn, maker="triton_op", **options)

    def Library(self, ns: str, kind: str, dispatch_key: str = "") -> "OpCopiesLibrary":
        return OpCopiesLibrary(self, ns, dispatch_key)

    def __getattr__(self, function: str) -> Any:
        """impl, register_fake and the like."""
        if not function.startswith(("impl", "register_")):
            raise AttributeError(function)

        def register(op: Any, *args: Any, **options: Any) -> Any:
            if isinstance(op, OpCopiesLibrary):
                return lambda kernel: op.impl(args[0], kernel, *args[1:], **options)
            name = op_name(op)
            if library := self.library_of(name):
                return getattr(torch.library, function)(name, *args, **options | {"lib": library})
            return register_nothing(*args)

        return register

    def library_of(self, name: str) -> Any:
        """Where an op's kernels go. They may also be for an op that another library defines."""
        if name not in self._libraries:
            self._libraries[name] = torch.library.Library(name.partition("::")[0], "IMPL")
        library = self._libraries[name]
        return library if library and library.m else None

    def _claim(self, name: str) -> bool:
        table = vars(torch.library).get("hotloop_op_table")
        if find_op(name) is not None and (table is None or name not in table.copies):
            self._libraries[name] = None
            return False
        table = vars(torch.library)["hotloop_op_table"] = table or OpTable()
        table.schemas.setdefault(name, None)
        return True

    def _hold(self, name: str, library: torch.library.Library) -> None:
        vars(torch.library)["hotloop_op_table"].copies[name] = self, library
        self._libraries[name], self.is_replaced = library, False


class OpCopiesLibrary:
    def __init__(self, copies: OpCopies, ns: str, dispatch_key: str) -> None:
        self.copies, self.ns, self.dispatch_key = copies, ns, dispatch_key

    def define(self, schema: str, alias_analysis: str = "", **options: Any) -> str:
        name, _, rest = schema.partition("(")
        self.copies.define(self._full(name.strip()), f"({rest}", alias_analysis, **options)
        return name.strip()

    def impl(self, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> Any:
        if library := self.copies.library_of(self._full(op_name)):
            library.impl(self._full(op_name), fn, dispatch_key or self.dispatch_key, **options)
        return fn

    def _register_fake(self, op_name: str, fn: Any, **_: Any) -> None:
        self.copies.register_fake(self._full(op_name), fn)

    def _full(self, op: Any) -> str:
        return f"{self.ns}::{op_name(op).rpartition('::')[2]}"


def op_name(op: Any) -> str:
    return op if isinstance(op, str) else getattr(op, "_qualname", None) or op.name()


def find_op(name: str) -> Any:
    namespace, _, short = name.partition("::")
    packet, _, overload = short.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)


def register_nothing(*args: Any, **_: Any) -> Any:
    """Gives back the function, whether it is given now or, as to a decorator, next."""
    return next((each for each in args if callable(each)), lambda function: function)


def announce_writes(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Tells autograd, as custom_op does: an update in place is seen by the tensor's version."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    torch.autograd.graph.increment_version(filter(torch.is_tensor, torch.utils._pytree.tree_leaves(written)))
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return op.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *args, **kwargs)


op_copies = OpCopies()
