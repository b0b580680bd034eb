"""Makes a result's objects without running their constructors. Generated programs carry a copy of this file."""

import collections
import contextlib
import enum
import gc
import importlib
import sys
import types
import typing

RESULT_BASES: dict[str, typing.Any] = {
    "object": object,
    "tuple": tuple,
    "list": list,
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "SimpleNamespace": types.SimpleNamespace,
}
# A class's module, its qualified name, its base, the fields of a named tuple or an enum, and whether it is installed.
ClassKey = tuple[str, str, str, tuple[str, ...] | None, bool]


class ResultClasses:
    """Those found so far. They are attributes, which torch.compile reads one at a time, after each was looked for."""

    names: typing.ClassVar[dict[typing.Any, str]] = {}


def result_object(
    kind: typing.Any, base: str, items: typing.Any, attributes: dict[str, typing.Any], mirrored: tuple[str, ...] = ()
) -> typing.Any:
    """The items that are named in `mirrored` are attributes too."""
    if base == "tuple":
        made = tuple.__new__(kind, items)
    elif base == "list":
        made = list.__new__(kind)
        list.extend(made, items)
    else:
        made = RESULT_BASES[base].__new__(kind)
        for key in items:
            RESULT_BASES[base].__setitem__(made, key, items[key])
    for name in mirrored:
        object.__setattr__(made, name, items[name])
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def result_class(key: ClassKey, caller: typing.Any = None) -> typing.Any:
    """`caller` is the module whose forward asks. If it is a drop-in, the class is the one that its original returns."""
    original = getattr(caller, "_live_module", None)
    code = caller if original is None else original
    return getattr(ResultClasses, look_for_class(key, code if isinstance(code, types.FunctionType) else type(code)))


def look_for_class(key: ClassKey, code: typing.Any) -> str:
    if (key, code) not in ResultClasses.names:
        kind = (None if key[4] else class_near(code, key)) or class_by_name(key) or stand_in_class(key)
        setattr(ResultClasses, f"class_{id(kind)}", kind)
        ResultClasses.names[key, code] = f"class_{id(kind)}"
    return ResultClasses.names[key, code]


vars(look_for_class)["_dynamo_marked_constant"] = True  # as assume_constant_result does, without its slow import


def is_installed_module(name: str) -> bool:
    package = name.partition(".")[0]
    files = [getattr(sys.modules.get(each), "__file__", None) for each in (name, package)]
    return package in sys.stdlib_module_names or (name != "__main__" and "-packages" in str(files))


def plain_class_name(name: str) -> str:
    """A kernel's file renames those classes of the original whose names it needs itself."""
    return name.removeprefix("original_").rstrip("_")


def class_fits(kind: typing.Any, key: ClassKey) -> bool:
    if not issubclass(type(kind), type) or plain_class_name(kind.__qualname__) != key[1] or "stands_in" in vars(kind):
        return False
    if key[2] == "Enum":
        return issubclass(kind, enum.Enum)
    return issubclass(kind, RESULT_BASES[key[2]]) and (key[2] != "tuple" or getattr(kind, "_fields", None) == key[3])


def class_near(code: typing.Any, key: ClassKey) -> typing.Any:
    """The first that a function or class leads to, by closures and globals. A name alone does not tell the classes of
    two calls of one function apart, nor a file's class from a kernel's copy of it."""
    queue, seen = collections.deque([code]), {id(code)}
    while queue and len(seen) < 200_000:
        value = queue.popleft()
        if issubclass(type(value), (type, types.FunctionType, types.ModuleType)):
            home = str(value.__name__ if issubclass(type(value), types.ModuleType) else value.__module__)
            if is_installed_module(home) or home.partition(".")[0] == "hotloop":
                continue
            if class_fits(value, key):
                return value
        fresh = [each for each in gc.get_referents(value)[:5000] if id(each) not in seen]
        seen.update(map(id, fresh))
        queue.extend(fresh)
    return None


def class_by_name(key: ClassKey) -> typing.Any:
    """Only an installed module is imported, since importing a user's script would run it."""
    if key[4]:
        with contextlib.suppress(ImportError):
            importlib.import_module(key[0])
    found: typing.Any = sys.modules.get(key[0])
    for name in key[1].split("."):
        found = getattr(found, name, None)
    if class_fits(found, key):
        return found
    kinds, seen = [enum.Enum if key[2] == "Enum" else RESULT_BASES[key[2]]], set[int]()
    for kind in kinds:
        fresh = [each for each in type.__subclasses__(kind) if id(each) not in seen]
        seen.update(map(id, fresh))
        kinds += fresh
    return next((kind for kind in reversed(kinds) if class_fits(kind, key) and class_home(kind) == key[0]), None)


def class_home(kind: type) -> str:
    """A task's module is named after its path, on which no kernel may depend."""
    return "" if str(kind.__module__).startswith("hotloop_task_") else kind.__module__


def stand_in_class(key: ClassKey) -> typing.Any:
    """For a process that lacks the class: it has the same name and holds the same data, but has no methods."""
    module, qualified, base, fields, _ = key
    name = qualified.rpartition(".")[2]
    makers: dict[str, typing.Any] = {"Enum": enum.Enum, "tuple": collections.namedtuple}
    kind: typing.Any = type(name, (RESULT_BASES[base],), {}) if fields is None else makers[base](name, fields)
    kind.__module__, kind.__qualname__, kind.stands_in = module, qualified, key
    return kind
