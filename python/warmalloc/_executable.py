"""Tells a command from a Python script, and starts it as a shell would."""

import errno
import os
import shutil
import signal
from pathlib import Path
from typing import NoReturn

from warmalloc._errors import InvalidArgumentError

_PYTHON_SUFFIXES = (".py", ".pyc", ".pyz", ".zip")
_SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")


def find_command(word: str) -> str | None:
    """The file to execute, or None if `word` is something for this Python to run."""
    path = Path(word)
    if any((path / name).is_file() for name in ("__main__.py", "__main__.pyc")):
        return None
    if path.is_dir() or not path.exists():  # A folder named `python` or `deepspeed` must not hide the command.
        if command := shutil.which(word):
            return command
        reason = "a folder without __main__.py" if path.is_dir() else "no such file or command; for a module, use -m"
        raise InvalidArgumentError(f"cannot open {word}: {reason}")
    if not os.access(path, os.R_OK):
        raise InvalidArgumentError(f"cannot open {word}: permission denied")
    if _is_python(path):
        return None
    if command := shutil.which(word):
        return command
    if not os.access(path, os.X_OK):
        raise InvalidArgumentError(
            f"{word} is not executable. Run `chmod +x` on it, or name its interpreter: `warmalloc run bash {word}`."
        )
    return word if os.sep in word else f"./{word}"


def _is_python(path: Path) -> bool:
    if path.suffix in _PYTHON_SUFFIXES or not path.is_file():  # Reading from a pipe would use the script up.
        return True
    with path.open("rb") as file:
        first_line = os.fsdecode(file.readline(4096))
    if not first_line.startswith("#!"):
        return not first_line.startswith("\x7fELF") and path.suffix not in _SHELL_SUFFIXES
    words = [Path(word) for word in first_line[2:].split()]
    if not any("python" in word.name for word in words):  # A folder's name says nothing: /envs/python3/bin/bash.
        return False
    # An environment's own command, such as its bin/torchrun, lies beside the Python that must run it.
    return words[0].parent.resolve() != path.resolve().parent


def execute(command: str, words: list[str]) -> NoReturn:
    """Replaces this process, so signals, the terminal and the exit status are the command's own."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execv(command, words)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # A script without a #! line.
            shell = shutil.which("bash") or "/bin/sh"
            os.execv(shell, [shell, command, *words[1:]])
        reason = "the interpreter on its #! line was not found" if error.errno == errno.ENOENT else error.strerror
        raise InvalidArgumentError(f"cannot run {words[0]}: {reason}") from error
