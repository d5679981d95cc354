"""What the package raises. The extension maps the library's error codes to these."""

from typing import Literal


class Error(RuntimeError):
    """Any failure but running out of memory."""


class InvalidArgumentError(Error, ValueError):
    """A size, device or pool that makes no sense."""


class InvalidPointerError(Error, ValueError):
    """An address that is not the start of a live block."""


class InvalidOptionError(Error, ValueError):
    """A bad value, a conflict, or a change after the first allocator was made. The message names the flag."""


class NoDeviceError(Error):
    """There is no such GPU, or no driver."""


class DeviceError(Error):
    """A driver call failed."""


class UnsupportedError(Error):
    """The device, the strategy or the framework's version cannot do this."""


class AsleepError(Error):
    """The memory is asleep, and has to be woken first."""


class MissingLibraryError(Error, ImportError):
    """A shared library that warmalloc needs could not be loaded."""


class OutOfMemoryError(MemoryError):
    """A request that could not be met. The allocator stays usable. Sizes are in bytes."""

    device: int
    cause: Literal["device", "limit", "headroom", "host"]
    request: int
    allocated: int
    reserved: int
    pending: int
    largest_free_block: int
    limit: int
    device_free: int
    device_total: int
    stream: int
    lacks_addresses: bool  # The device had no more virtual addresses, whatever memory it had.


# Tracebacks and pickles should give the public names.
for _class in (Error, *Error.__subclasses__(), OutOfMemoryError):
    _class.__module__ = "warmalloc"
