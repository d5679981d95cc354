"""The machine's GPUs, as NVML sees them. A GPU is known by its UUID: NVML and CUDA number them differently."""

import contextlib
import ctypes
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

import pynvml

from warmalloc._errors import NoDeviceError


class GpuLostError(Exception):
    """The GPU has fallen off the bus or been taken away."""


class FieldError(Exception):
    """One query gave no value. The message says why."""


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    index: int  # NVML's, which nvidia-smi shows.
    cuda_device: int | None  # None if CUDA hides it from this process.

    def __str__(self) -> str:
        cuda = "not visible to CUDA" if self.cuda_device is None else f"CUDA device {self.cuda_device}"
        return f"GPU {self.index}: {self.name} ({self.uuid}, {cuda})"

    def utilisation(self) -> int:
        """In percent."""
        with self._queried() as handle:
            return int(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)

    def memory(self) -> tuple[int, int]:
        """The bytes in use, and in all."""
        with self._queried() as handle:
            try:
                # Like nvidia-smi, version 2 does not count what the driver sets aside as used.
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
            except pynvml.NVMLError_FunctionNotFound:
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            return int(memory.used), int(memory.total)

    @contextlib.contextmanager
    def _queried(self) -> Iterator[object]:
        try:
            yield pynvml.nvmlDeviceGetHandleByUUID(self.uuid)
        except (pynvml.NVMLError_GpuIsLost, pynvml.NVMLError_NotFound, pynvml.NVMLError_ResetRequired) as error:
            raise GpuLostError(f"NVML: {error}") from error
        except pynvml.NVMLError_NotSupported as error:
            raise FieldError("not supported by this card") from error
        except pynvml.NVMLError as error:
            raise FieldError(f"NVML: {error}") from error


@dataclass(frozen=True)
class Machine:
    driver_version: str
    gpus: list[Gpu]
    problems: list[str]  # One sentence for each GPU that NVML counts but cannot reach.


@contextlib.contextmanager
def open_machine() -> Iterator[Machine]:
    """Raises NoDeviceError if there is no driver. It creates no CUDA context, so it takes no GPU memory."""
    try:
        pynvml.nvmlInit()
        driver_version, count = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise NoDeviceError(
            f"no working NVIDIA driver was found ({error}). Check that nvidia-smi runs; in a container, that it was "
            "started with access to the GPUs."
        ) from error
    try:
        machine = Machine(driver_version, [], [])
        cuda_devices = _cuda_devices_by_uuid()
        for index in range(count):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                identity, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
                machine.gpus.append(Gpu(identity, name, index, cuda_devices.get(identity)))
            except pynvml.NVMLError as error:
                machine.problems.append(f"GPU {index} cannot be reached (NVML: {error})")
        yield machine
    finally:
        pynvml.nvmlShutdown()


def _cuda_devices_by_uuid() -> dict[str, int]:
    """Asks the driver, which alone knows what CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER come to."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {}
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return {}
    ordinals = {}
    for ordinal in range(count.value):
        device, identity = ctypes.c_int(), ctypes.create_string_buffer(16)
        # Under MIG the first version of cuDeviceGetUuid names the whole card, as NVML does.
        if not driver.cuDeviceGet(ctypes.byref(device), ordinal) and not driver.cuDeviceGetUuid(identity, device):
            ordinals[f"GPU-{uuid.UUID(bytes=identity.raw)}"] = ordinal
    return ordinals
