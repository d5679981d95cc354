"""Serves ONNX Runtime's CUDA provider from the process-wide allocators."""

import ctypes

import warmalloc
from warmalloc._loader import load_core

__all__ = ["provider_options"]

_OPTIONS = ("gpu_external_alloc", "gpu_external_free", "gpu_external_empty_cache")


class _Functions(ctypes.Structure):
    """As in warmalloc/adapters/onnxruntime.h."""

    _fields_ = tuple((name, ctypes.c_void_p) for name in _OPTIONS)


def provider_options(device: int = 0) -> dict[str, str]:
    """The options for a session: `providers=[("CUDAExecutionProvider", provider_options(device))]`.

    It makes the device's allocator, so a bad flag or a missing GPU is raised here.
    """
    kind = next(option for option in warmalloc.effective_options(device) if option.member == "device")
    if kind.value != "cuda":
        raise warmalloc.UnsupportedError(f"ONNX Runtime's kernels need a real device's addresses. Unset {kind.flag}.")
    warmalloc.allocator(device)
    # Looking through the extension finds the very libwarmalloc that it uses.
    get_functions = ctypes.CDLL(load_core().__file__).warmalloc_get_onnxruntime_functions
    get_functions.restype = _Functions
    functions = get_functions(int(device))
    return {"device_id": str(int(device))} | {name: str(getattr(functions, name)) for name in _OPTIONS}
