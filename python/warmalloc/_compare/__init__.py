"""The parts of `warmalloc compare`."""
