"""`file.py:name`: writes the few lines that make a function, a module or a factory look like a KernelBench file."""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from torch import nn

from hotloop.tasks.errors import TaskError, blame
from hotloop.tasks.execute import seeded
from hotloop.tasks.formats.syntax import SourceFile, unused_name
from hotloop.tasks.task import Task

_FUNCTION = """
class {constructor}(torch.nn.Module):
    def forward(self, {parameters}):
        return {function}({arguments})
"""
_INSTANCE = """
def {constructor}():
    from copy import deepcopy

    return deepcopy({name})
"""
_FACTORY = """
def {constructor}():
    return {name}()[0]
"""
_INPUTS = """
def {get_inputs}():
    return {inputs}
"""


def adapt(task: Task, name: str, inputs: Mapping[str, str]) -> Task:
    """`task` holds the file's source, and `inputs` the expressions that draw each argument."""
    namespace = vars(task.namespace())
    if not callable(namespace.get(name)):
        raise TaskError(f"{task.path} defines no function or module named {name!r}")
    target, taken = namespace[name], {*namespace, *SourceFile(task.source).mentioned(), *inputs}
    constructor, get_inputs = unused_name("Model", taken), unused_name("get_inputs", taken)
    get_init_inputs, model = None, ""

    if isinstance(target, type):
        if not issubclass(target, nn.Module):
            raise TaskError(f"{task.name}: {name} is a class, but not an nn.Module")
        constructor, get_init_inputs = name, _init_inputs(task, target, namespace)
        forward = target.forward.__get__(target)  # bound, so that its signature has no self
    elif isinstance(target, nn.Module):
        model, forward = _INSTANCE.format(constructor=constructor, name=name), target.forward
    else:
        forward = target

    if isinstance(target, type | nn.Module) and not inputs and "get_inputs" in namespace:
        drawn = ""
    elif isinstance(target, type | nn.Module):
        drawn = f"[{', '.join(_bind(task, forward, inputs, by_position=True).values())}]"
    elif inputs or _required(target):
        bound = _bind(task, forward, inputs, by_position=False)
        model, drawn = wrap_function(constructor, name, target, list(bound)), f"[{', '.join(bound.values())}]"
    else:
        model, drawn = _factory(task, constructor, name, target), f"list({name}()[1])"

    parts = [task.source, "" if "torch" in namespace else "\nimport torch\n", model]
    parts.append(drawn and _INPUTS.format(get_inputs=get_inputs, inputs=drawn))
    names = {"constructor": constructor, "get_init_inputs": get_init_inputs}
    names["get_inputs"] = get_inputs if drawn else "get_inputs"
    return task.model_copy(update={"source": "\n".join(filter(None, parts)), **names})


def wrap_function(constructor: str, expression: str, function: Callable[..., Any], names: list[str]) -> str:
    signature = _parameters(function)
    parameters = [unused_name(name, {"self", expression}) for name in names]
    is_prefix = list(signature)[: len(names)] == names
    arguments = [
        f"{name}={parameter}" if _takes_keyword(signature.get(name), is_prefix) else parameter
        for name, parameter in zip(names, parameters, strict=True)
    ]
    fields = {"parameters": ", ".join(parameters), "arguments": ", ".join(arguments)}
    return _FUNCTION.format(constructor=constructor, function=expression, **fields)


def _takes_keyword(parameter: Parameter | None, is_prefix: bool) -> bool:
    if parameter is None or parameter.kind == Parameter.POSITIONAL_ONLY:
        return False
    return parameter.kind == Parameter.KEYWORD_ONLY or not is_prefix


def _factory(task: Task, constructor: str, name: str, factory: Callable[[], Any]) -> str:
    with blame(f"{task.name}: {name}()"), seeded("cpu", 0):
        made = factory()
    if not (isinstance(made, list | tuple) and len(made) == 2 and callable(made[0])):
        raise TaskError(f"{task.name}: {name}() must return (module, inputs), not a {type(made).__name__}")
    if not isinstance(made[1], list | tuple):
        raise TaskError(f"{task.name}: {name}() must return its inputs as a list, not a {type(made[1]).__name__}")
    if isinstance(made[0], nn.Module):
        return _FACTORY.format(constructor=constructor, name=name)
    function = f"{name}_function"
    wrapper = _FUNCTION.format(constructor=constructor, function=function, parameters="*inputs", arguments="*inputs")
    return f"\n{function} = {name}()[0]\n\n{wrapper}"


def _init_inputs(task: Task, module: type, namespace: Mapping[str, Any]) -> str | None:
    if "get_init_inputs" in namespace:
        return "get_init_inputs"
    if required := _required(module):
        advice = "name an instance, or a factory that returns (module, inputs), or define get_init_inputs()"
        raise TaskError(f"{task.name}: {module.__name__}() needs {', '.join(required)}; {advice}")
    return None


def _bind(task: Task, function: Callable[..., Any], inputs: Mapping[str, str], by_position: bool) -> dict[str, str]:
    """The inputs in the order of the signature. A module is called by position, so its gaps get their defaults."""
    parameters = _parameters(function)
    if missing := [name for name in _required(function) if name not in inputs]:
        raise TaskError(
            f"{task.name} needs {', '.join(missing)}; describe each like --input '{missing[0]}=f32[64,128]'"
        )
    if not inputs:
        raise TaskError(f"{task.name} needs inputs; describe each like --input 'x=f32[64,128]'")
    if not parameters or any(parameter.kind == Parameter.VAR_POSITIONAL for parameter in parameters.values()):
        return dict(inputs)
    if unknown := [name for name in inputs if name not in parameters]:
        raise TaskError(f"{task.name} has no argument {unknown[0]}; it takes {', '.join(parameters)}")
    if not by_position:
        return {name: inputs[name] for name in parameters if name in inputs}
    names = list(parameters)[: 1 + max(map(list(parameters).index, inputs))]
    if parameters[names[-1]].kind == Parameter.KEYWORD_ONLY:
        raise TaskError(f"{task.name}: {names[-1]} is keyword-only; wrap the module in a function or a factory")
    return {name: inputs.get(name, repr(parameters[name].default)) for name in names}


def _parameters(function: Callable[..., Any]) -> Mapping[str, Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # one of torch's builtins
        return {}


def _required(function: Callable[..., Any]) -> list[str]:
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    parameters = _parameters(function).values()
    return [each.name for each in parameters if each.default is Parameter.empty and each.kind not in variadic]
