"""Runs a command that must not outlive its owner: `python -m surfrl.inference.tether COMMAND...`.

The owner holds the other end of standard input, so even its SIGKILL closes it. This process leads
a group, and ends the whole group, since an engine's workers can survive their own parent.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading

_GRACE_SECONDS = 3  # in which an engine frees its shared memory


def main() -> None:
    if os.getpgrp() != os.getpid():
        os.setsid()
    try:
        child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
        threading.Thread(target=_end_with_owner, args=[child], daemon=True).start()
        print(f"The process ended with status {child.wait()}.", flush=True)
    except OSError as error:
        print(error, flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)


def _end_with_owner(child: "subprocess.Popen[bytes]") -> None:
    while os.read(0, 1):
        pass
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
