"""Loads the extension, and with it libwarmalloc and the CUDA runtime."""

import ctypes
import importlib
import re
from types import ModuleType

from warmalloc._errors import MissingLibraryError
from warmalloc._paths import cuda_runtime_dirs


def load_core() -> ModuleType:
    try:
        return importlib.import_module("warmalloc._core")
    except ImportError as error:
        missing = re.match(r"(libcudart\.so\.(\d+)): cannot open", str(error))
        if missing is None:
            raise MissingLibraryError(f"warmalloc's compiled extension could not be loaded: {error}") from error
    _load_cuda_runtime(soname=missing[1], major=missing[2])
    return importlib.import_module("warmalloc._core")


def _load_cuda_runtime(soname: str, major: str) -> None:
    folders = cuda_runtime_dirs()
    for folder in folders:
        if (folder / soname).exists():
            ctypes.CDLL(str(folder / soname))
            return
    wheel = "nvidia-cuda-runtime-cu12" if major == "12" else f"'nvidia-cuda-runtime=={major}.*'"
    others = f" Other versions are in {', '.join(map(str, folders))}." if folders else ""
    raise MissingLibraryError(
        f"this build of warmalloc needs the CUDA {major} runtime, and {soname} was not found.{others} "
        f"Run `pip install {wheel}`, or set CUDA_HOME to a CUDA {major} toolkit. Neither needs a GPU."
    )
