"""Runs a script or a module as `python` itself would.

runpy's public functions put the old `__main__` and `sys.argv[0]` back when the code returns, which breaks pickling
in the threads and exit handlers that are still to run.
"""

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType, TracebackType


def run_module(name: str, arguments: list[str]) -> None:
    _become_main(["-m", *arguments], Path.cwd())
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def run_script(script: str, arguments: list[str]) -> None:
    path = os.path.join(Path.cwd(), script)  # noqa: PTH118 - Python keeps the path as it was typed.
    if pkgutil.get_importer(path) is not None:  # A folder or a zip file with a __main__.py.
        _become_main([script, *arguments], None)
        sys.path.insert(0, path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    main = _become_main([script, *arguments], Path(path).resolve().parent)
    if path.endswith(".pyc"):
        main.__loader__ = compiled = SourcelessFileLoader("__main__", path)
        code = compiled.get_code("__main__")
    else:
        main.__loader__ = SourceFileLoader("__main__", path)
        code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
    vars(main).update(__file__=path, __cached__=None)
    exec(code or "", vars(main))


def report(error: BaseException) -> None:
    """Prints an uncaught exception, without the frames that led to the script."""
    frames: TracebackType | None = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__", "").startswith("warmalloc."):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def _become_main(argv: list[str], first_on_path: Path | None) -> ModuleType:
    sys.argv[:] = argv
    # Under -P and -I, Python put nothing on the path for warmalloc, and would put nothing there for the script.
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[:1] = [] if first_on_path is None else [str(first_on_path)]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    return main
