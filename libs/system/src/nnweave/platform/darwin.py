"""What only macOS is asked."""

import ctypes


def sysctl(name: str) -> int:
    """A number that macOS gives by name; 0 if this version has none such."""
    number = ctypes.c_int()
    answer = ctypes.byref(number), ctypes.byref(ctypes.c_size_t(ctypes.sizeof(number)))
    ctypes.CDLL(None).sysctlbyname(name.encode(), *answer, None, ctypes.c_size_t())
    return number.value
