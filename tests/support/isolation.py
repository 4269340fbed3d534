"""Moves the tests into a network namespace that has only loopback."""

import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1  # from sockios.h and if.h


def isolate_network():
    """Enter a new network namespace, and return False if that is not possible.

    Call this before any thread starts; importing NumPy starts one.
    """
    if sys.platform != "linux":
        return False
    user_id, group_id = os.getuid(), os.getgid()
    try:
        os.unshare(os.CLONE_NEWNET | (os.CLONE_NEWUSER if user_id else 0))
    except OSError:
        return False
    if user_id:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user_id} {user_id} 1")
        Path("/proc/self/gid_map").write_text(f"{group_id} {group_id} 1")
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return True
