"""The host build's locks. A process may fork, as a DataLoader does, while a thread holds one."""

import os
import sys
import threading

# The scheduler's stacks and each kernel's threadgroup memory exist once, so launches take turns.
launching = threading.Lock()

# A fork waits for this lock. It is held while a compiler starts, because a child that inherited the
# writing end of a pipe would keep the parent waiting, and around tempfile, which has a lock too.
no_fork = threading.RLock()


def _after_fork_in_child() -> None:
    """The thread that was launching does not exist in the child, and will never finish."""
    global launching
    launching = threading.Lock()
    no_fork.release()


if sys.platform != "win32":
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_after_fork_in_child
    )
