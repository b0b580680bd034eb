"""`python boot.py JOB PROGRAM...` runs a program as `python PROGRAM...` would, while it is recorded or replayed."""

import builtins
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any


def main() -> None:
    extends_path = not getattr(sys.flags, "safe_path", False)
    if extends_path:
        del sys.path[0]  # this file's folder
    job, *words = sys.argv[1:]
    compile_file = _enter(job)

    import pkgutil
    import runpy

    module = ModuleType("__main__")
    sys.modules["__main__"] = module
    namespace = vars(module)
    namespace["__builtins__"] = builtins
    sys.excepthook = _show_without_our_frames
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        sys.path[:0] = [""] * extends_path
        exec(compile(words[1], "<string>", "exec"), namespace)
    elif words[0] == "-m":
        sys.argv = ["-m", *words[2:]]
        sys.path[:0] = [os.getcwd()] * extends_path
        runpy._run_module_as_main(words[1])  # type: ignore[attr-defined]
    elif pkgutil.get_importer(words[0]):  # a folder or a zip file
        sys.argv = words
        sys.path.insert(0, os.path.abspath(words[0]))
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        sys.argv, path = words, os.path.abspath(words[0])
        sys.path[:0] = [os.path.dirname(os.path.realpath(path))] * extends_path
        namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        exec(compile_file(path), namespace)


def _enter(text: str) -> Callable[[str], Any]:
    import json

    try:
        from hotloop.tools.replay import hooks, inside
    except ImportError as error:
        print(f"hotloop: {sys.executable} cannot import hotloop ({error}). Install it there", file=sys.stderr)
        raise SystemExit(2) from None
    job = json.loads(text)
    if job.pop("do") == "record":
        inside.record(**job)
    else:
        inside.replay(**job)
    return hooks.compile_file


def _show_without_our_frames(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    ours, kept = os.path.dirname(__file__), []
    while trace:
        if os.path.dirname(trace.tb_frame.f_code.co_filename) != ours:
            kept.append(trace)
        trace = trace.tb_next
    for entry in reversed(kept):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    sys.__excepthook__(kind, error.with_traceback(trace), trace)


if __name__ == "__main__":
    main()
