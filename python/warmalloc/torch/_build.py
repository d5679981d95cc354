"""Compiles the plug-in against the installed PyTorch, once, and loads it."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import warmalloc
from warmalloc import _paths

_SOURCES = Path(__file__).parent / "csrc"
_FLAGS = ["-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]
_ERROR_LINES = 20


def load_plugin(torch: ModuleType, release: tuple[int, int]) -> ctypes.CDLL:
    warmalloc.active_devices()  # Loads libwarmalloc. The plug-in finds it, like PyTorch's libraries, already loaded.
    library = cache_dir() / f"torch-{release[0]}.{release[1]}-{_fingerprint(torch)}.so"
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(library))
    with _locked(library.with_suffix(".lock")):
        with contextlib.suppress(OSError):  # Another rank may have built it meanwhile.
            return ctypes.CDLL(str(library))
        _compile(compile_command(torch, release), library)
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise warmalloc.MissingLibraryError(
            f"the PyTorch plug-in was compiled, but does not load: {error}. "
            "Set CXX to a compiler that is no newer than this environment's libstdc++."
        ) from error


def cache_dir() -> Path:
    if folder := os.environ.get("WARMALLOC_CACHE_DIR"):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "warmalloc").absolute()


def compile_command(torch: ModuleType, release: tuple[int, int]) -> list[str]:
    """All of it but the output."""
    root = Path(torch.__path__[0])
    includes = [
        _folder_with("c10/cuda/CUDACachingAllocator.h", [root / "include", Path(sys.prefix, "include")], "PyTorch"),
        *(_folder_with(header, _cuda_include_dirs(), "CUDA") for header in ("cuda_runtime.h", "crt/host_defines.h")),
    ]
    return [
        *_compiler(),
        *_FLAGS,
        f"-DWARMALLOC_TORCH_VERSION={release[0] * 100 + release[1]}",
        f"-I{_paths.include_dir()}",
        # Naming /usr/include again would hide the C++ library's headers.
        *(f"-isystem{folder}" for folder in dict.fromkeys(includes) if folder != Path("/usr/include")),
        str(_SOURCES / "plugin.cc"),
        *(f"-L{folder}" for folder in (_paths.library_dir(), root / "lib", Path(sys.prefix, "lib"))),
        *("-lwarmalloc", "-lc10", "-lc10_cuda"),
    ]


def _fingerprint(torch: ModuleType) -> str:
    """Differs if the plug-in would. Machines may share the cache, and environments may lie anywhere."""
    c10 = Path(torch.__path__[0], "lib", "libc10_cuda.so")
    build = (torch.__version__, torch.version.git_version, torch.version.cuda, c10.exists() and c10.stat().st_size)
    digest = hashlib.sha256(repr((build, platform.machine(), platform.libc_ver(), _FLAGS)).encode())
    for source in sorted(_SOURCES.iterdir()) + sorted(_paths.include_dir().glob("warmalloc/*.h")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    problem = f"CXX names {chosen[0]}, which was not found" if chosen else "no C++ compiler was found"
    raise warmalloc.UnsupportedError(
        f"the PyTorch plug-in is compiled on first use, but {problem}. Install g++ 11 or newer, or set CXX."
    )


def _cuda_include_dirs() -> list[Path]:
    """Best first. NVIDIA's runtime wheel lacks the crt folder, which Triton's has."""
    wheels = ("nvidia/cu13", "nvidia/cuda_runtime", "nvidia/cuda_nvcc", "triton/backends/nvidia")
    roots = [Path(entry, wheel) for wheel in wheels for entry in sys.path]
    roots += [*Path(sys.prefix).glob("targets/*"), *(folder.parent for folder in _paths.cuda_runtime_dirs())]
    return [root / "include" for root in (*roots, Path("/usr"))]


def _folder_with(header: str, folders: list[Path], owner: str) -> Path:
    for folder in folders:
        if (folder / header).is_file():
            return folder
    remedy = "Run `pip install triton`, or set CUDA_HOME to a toolkit" if owner == "CUDA" else "Reinstall PyTorch"
    raise warmalloc.UnsupportedError(f"the PyTorch plug-in needs {owner}'s header {header}. {remedy}.")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock only saves work, so a file system without locks will do. It dies with its process."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.open("a")
    except OSError as error:
        raise warmalloc.Error(
            f"cannot write the PyTorch plug-in to {path.parent}: {error.strerror}. "
            "Set WARMALLOC_CACHE_DIR to a folder that you can write."
        ) from error
    with lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _compile(command: list[str], library: Path) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("warmalloc: compiling the PyTorch plug-in, once", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        partial = Path(scratch, library.name)
        command = [*command, "-o", str(partial)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode != 0:
            output = "\n".join(result.stderr.splitlines()[:_ERROR_LINES])
            raise warmalloc.Error(
                "the PyTorch plug-in did not compile. It needs a C++20 compiler, such as g++ 11 or newer; "
                f"CXX chooses one.\n{shlex.join(command)}\n{output}"
            )
        partial.replace(library)  # Others see all of it or nothing.
