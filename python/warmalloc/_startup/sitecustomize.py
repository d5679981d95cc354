"""Attaches warmalloc to each Python beneath `warmalloc run`, which puts this folder first on PYTHONPATH.

That Python may be old, or belong to another environment, so this file asks little of it.
"""

import importlib
import importlib.util
import os.path
import sys

_FOLDER = os.path.dirname(__file__)  # noqa: PTH120 - pathlib is slow to import.


class _Apology:
    """Says why there is no warmalloc, but only in a process that turns out to want PyTorch."""

    def __init__(self, error: Exception) -> None:
        self._line = f"warmalloc: {sys.executable} keeps PyTorch's own allocator: {type(error).__name__}: {error}\n"

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "torch":
            sys.stderr.write(self._line)
            self._line = ""


def _borrow_package() -> None:
    """Imports the package around this file, and nothing else of the environment that holds it."""
    source = os.path.join(os.path.dirname(_FOLDER), "__init__.py")  # noqa: PTH118, PTH120
    spec = importlib.util.spec_from_file_location("warmalloc", source)
    assert spec is not None
    assert spec.loader is not None
    sys.modules["warmalloc"] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules["warmalloc"])
    except Exception:
        del sys.modules["warmalloc"]
        raise


def _attach() -> None:
    # Some launchers pass only a few variables on to other machines, and PYTHONPATH is among them.
    os.environ.setdefault("WARMALLOC_ENABLE", "1")
    try:
        if importlib.util.find_spec("warmalloc") is None:
            _borrow_package()
        importlib.import_module("warmalloc._launch").attach_if_enabled()
    except Exception as error:
        sys.meta_path.insert(0, _Apology(error))


sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
del sys.modules["sitecustomize"]
try:
    importlib.import_module("sitecustomize")  # The user's own. If there is none, `site` ignores the error.
finally:
    _attach()
