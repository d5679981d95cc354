"""Recognises the archives and compressed files that no reader opens, so that the error can say what to do."""

import re

_KINDS = {
    rb"PK\x03\x04": "a zip archive, or a file of torch.save",
    rb"\xfd7zXZ\x00": "compressed with xz",
    rb"BZh[1-9]1AY&SY": "compressed with bzip2",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"\x1f\x8b\x08": "gzipped twice",
    rb"(?s).{257}ustar(\x0000|  \x00)": "a tar archive",
}


def kind(head: bytes) -> str | None:
    """`head` is the start of a file, with one layer of gzip taken off."""
    return next((name for mark, name in _KINDS.items() if re.match(mark, head)), None)
