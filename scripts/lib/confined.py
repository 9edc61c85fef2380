"""Runs a command within the limits of a default container. For the tests and the benchmarks."""

import functools
import subprocess

UNSHARE = ["unshare", "--map-current-user", "--mount", "--keep-caps"]
ENTER = 'mount -t tmpfs -o size=64m shm /dev/shm && ulimit -n 1024 && exec setpriv --ambient-caps=-all "$@"'


def confined(*command: str) -> list[str]:
    """With 1024 descriptors, and a /dev/shm of its own of 64 MiB."""
    return [*UNSHARE, "sh", "-c", ENTER, "sh", *command]


@functools.cache
def why_not_confined() -> str:
    """Empty if this user can confine a command."""
    result = subprocess.run(confined("true"), capture_output=True, text=True)
    return "" if result.returncode == 0 else f"this user cannot mount a /dev/shm: {result.stderr.strip()}"
