"""Names the line of code that a stack in a PyTorch snapshot comes from."""

import re
from pathlib import PurePosixPath

NO_STACK = "no Python stack, as in the backward pass or before the history"

_PYTHON_FILE = re.compile(r"\.py$|^<(?!frozen|built-in|invalid|unknown)")
_INSTALLED = re.compile(r"/(site|dist)-packages/|/lib/python\d")
_TORCH = re.compile(r"(^|/)torch/")
_LONGEST = 200


def line_of_code(frames: object) -> str:
    """The innermost line of the user's own, and if that calls into a library, the innermost outside PyTorch."""
    lines = []
    for frame in frames if isinstance(frames, list) else []:
        file, line, name = (
            (frame.get(key) for key in ("filename", "line", "name")) if type(frame) is dict else [None] * 3
        )
        if isinstance(file, str) and type(line) is int and isinstance(name, str) and _PYTHON_FILE.search(file):
            lines.append((file, f"{'/'.join(PurePosixPath(file).parts[-2:])}:{line} in {name}"[:_LONGEST]))
    if not lines:
        return NO_STACK
    outside = [(file, text) for file, text in lines if not _TORCH.search(file)] or lines
    innermost = outside[0][1]
    own = next((text for file, text in outside if not _INSTALLED.search(file)), innermost)
    return own if own == innermost else f"{own}, through {innermost}"
