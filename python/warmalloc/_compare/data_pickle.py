"""Loads a pickle as plain data. No class or function that the file names is ever looked up."""

import pickle
import re
from io import BufferedIOBase
from typing import NoReturn

from warmalloc._errors import InvalidArgumentError

# Protocols 2 and later announce themselves. Earlier ones start with a container or with a global's two names.
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|\([dl]p\d+\n|[}\]]q[\x00\x01]|c[\w.]+\n[\w.]+\n[(pq.]")


def starts_pickle(head: bytes) -> bool:
    return _PICKLE_START.match(head) is not None


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        named = ascii(f"{module}.{name}"[:100])
        raise InvalidArgumentError(f"refused: the pickle names {named}, and a snapshot holds only plain data")


def load(content: BufferedIOBase) -> object:
    try:
        return _DataUnpickler(content).load()
    except (InvalidArgumentError, MemoryError):
        raise
    except Exception as error:  # Bad data can raise nearly anything.
        raise InvalidArgumentError(f"the pickle is damaged or cut short: {str(error)[:100]!a}") from error
