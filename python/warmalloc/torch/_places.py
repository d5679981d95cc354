"""Finds the user's own lines in the stacks that PyTorch's history keeps, for `explain` and out-of-memory errors."""

import ctypes
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import NamedTuple

_MAX_CALLS = 3
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/"
_WARMALLOC = __file__.rsplit("/", 2)[0] + "/"


class Call(NamedTuple):
    file: str
    line: int
    function: str


def describe(calls: Iterable[Call], torch_folder: str) -> str:
    """The innermost calls in the user's files, one a line, with the line of any library that they led to."""
    own: dict[tuple[str, int], str] = {}
    in_libraries: list[str] = []
    for file, line, function in calls:
        if file.startswith((torch_folder + "/", _WARMALLOC, "<frozen ")):
            continue
        if installed := _INSTALLED.fullmatch(file):
            if not own:
                in_libraries.append(f"{installed[1]}:{line} in {function}")
        elif not file.startswith(_STANDARD_LIBRARY):
            if len(own) == _MAX_CALLS and (file, line) not in own:
                break
            own[file, line] = f"{_shorten(file)}:{line} in {function}"  # A comprehension's function comes after it.
    lines = list(own.values())
    if lines and in_libraries:
        lines[0] += f", through {in_libraries[0]}"
    return "\n".join(lines or in_libraries[:_MAX_CALLS])


def _shorten(file: str) -> str:
    try:
        return file.removeprefix(os.getcwd() + "/")  # noqa: PTH109
    except OSError:  # The folder is gone.
        return file


class _Frame(ctypes.Structure):
    """PythonFrame in csrc/explanation.h."""

    _fields_ = (("code", ctypes.py_object), ("instruction", ctypes.c_int))


def _calls(frames: Iterable[_Frame]) -> Iterator[Call]:
    for frame in frames:
        code: CodeType = frame.code
        lines = (line for start, end, line in code.co_lines() if start <= frame.instruction < end)
        yield Call(code.co_filename, next(lines, None) or code.co_firstlineno, code.co_name)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t)  # type: ignore[untyped-decorator]
def find_place(frames: int | None, count: int, place: int, size: int) -> None:
    """PlaceFinder in csrc/explanation.h."""
    import torch

    if frames is not None:
        text = describe(_calls((_Frame * count).from_address(frames)), torch.__path__[0])
        # Python must be able to decode the message, whatever the files' names and wherever they are cut off.
        whole = text.encode(errors="backslashreplace")[: size - 1].decode(errors="ignore")
        (ctypes.c_char * size).from_address(place).value = whole.encode()
