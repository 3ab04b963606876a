"""What containers, schedulers and administrators do to a process. Each applies to the caller."""

import ctypes
import errno
import os
import resource
import signal
import struct

NOBODY = 65534
IO_URING_SETUP = 425  # the same on every architecture
PIDFD_OPEN = 434


def drop_root():
    if os.geteuid() == 0:
        os.setgroups([])
        os.setresgid(NOBODY, NOBODY, NOBODY)
        os.setresuid(NOBODY, NOBODY, NOBODY)


def pin_to_one_core():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def forbid_locked_memory():
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
    drop_root()  # who is above the limit


def allow_more_files(count):
    """Lets the process open only that many more. Returns the limits as they were."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    free = [fd for fd in range(count + len(os.listdir("/proc/self/fd"))) if not _is_open(fd)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (free[count], before[1]))
    return before


def _is_open(fd):
    try:
        os.get_inheritable(fd)
    except OSError:
        return False
    return True


def deny_system_call(number):
    """As Docker's seccomp profile does."""
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    fail_with, allow = 0x0005_0000, 0x7FFF_0000
    set_no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, number),
        (give, 0, 0, fail_with | errno.EPERM),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    one, zero = ctypes.c_ulong(1), ctypes.c_ulong(0)
    if prctl(set_no_new_privileges, one, zero, zero, zero) or prctl(
        set_seccomp, ctypes.c_ulong(filter_mode), program, zero, zero
    ):
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")


def deny_io_uring():
    deny_system_call(IO_URING_SETUP)


def deny_pidfds():
    deny_system_call(PIDFD_OPEN)


def interrupt_constantly():
    """Python's handlers lack SA_RESTART, so each signal ends a blocking system call early."""
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)


def stop_interrupting():
    signal.setitimer(signal.ITIMER_REAL, 0)
