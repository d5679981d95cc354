"""Loads the extension, and with it libwarmalloc and the CUDA runtime."""

import contextlib
import ctypes
import importlib
import re
import warnings
from types import ModuleType

from warmalloc._errors import MissingLibraryError, UnsupportedError
from warmalloc._paths import cuda_major, cuda_runtime_dirs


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


def check_cuda_version(framework: str, version: str) -> None:
    """Refuses a build that cannot reach the GPU beside a framework built for CUDA `version`, and warns of a mix."""
    ours, theirs = cuda_major(), int(version.partition(".")[0])
    if ours == theirs:
        return
    mismatch = f"warmalloc was built {f'for CUDA {ours}' if ours else 'without CUDA'} and {framework} for CUDA {theirs}"
    remedy = (
        f"Build warmalloc again: `WARMALLOC_CUDA={theirs} pip install --force-reinstall --no-deps --no-cache-dir` "
        "with its folder or URL."
    )
    if ours is None:
        raise UnsupportedError(f"{mismatch}. {remedy}")
    if 0 < (driver := _driver_major()) < ours:
        raise UnsupportedError(f"{mismatch}, and the driver supports only CUDA {driver}. {remedy}")
    warnings.warn(f"{mismatch}, so the process will hold two CUDA runtimes. {remedy}", stacklevel=3)


def _driver_major() -> int:
    """0 if there is no driver. It does not start CUDA."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000
