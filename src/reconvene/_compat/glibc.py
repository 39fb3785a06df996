"""The state of glibc's resolver, which each thread has for itself."""

import ctypes

from reconvene._compat import available
from reconvene._compat.linux import IS_LINUX, libc


def disable_dns_in_this_thread(*, otherwise: str) -> bool:
    """Makes this thread's DNS queries fail at once, and tells whether that could be done."""
    if not IS_LINUX or not available(libc, "__res_init", "__res_state", otherwise=otherwise):
        return False
    libc["__res_init"]()
    state = libc["__res_state"]
    state.restype = ctypes.POINTER(ctypes.c_int)
    state()[1] = 0  # The `retry` field.
    return True
