"""Each way of taking one figure. Latencies are one-way means in microseconds, and bandwidths are in 10^9 bytes/s."""

import ctypes
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hosts import network, run_across, why_not
from pair import Failure, run_pair, serving, started, wait_until

# perftest's "MB".
MEBIBYTE = 2**20


@dataclass(frozen=True)
class Setup:
    bin: Path
    server_core: int
    client_core: int
    # Scales the length of every run.
    effort: float
    adopt: str = "auto"
    options: tuple[str, ...] = ()

    def count(self, full: int) -> int:
        return round(full * self.effort)

    def served(self, *command: str) -> list[str]:
        return [str(self.bin / "softhca"), "run", "--adopt", self.adopt, *self.options, "--", *command, "-d", "softhca0"]

    def pinned(self, server: Sequence[str], client: Sequence[str]) -> tuple[list[str], list[str]]:
        return ["taskset", "-c", str(self.server_core), *server], ["taskset", "-c", str(self.client_core), *client]


def find_number(pattern: str, output: str) -> float:
    found = re.search(pattern, output, re.MULTILINE)
    if not found:
        raise Failure(f"no figure in this output:\n{output}")
    return float(found[1])


def perftest(setup: Setup, program: str, size: int, iterations: int, figure: str) -> float:
    command = setup.served(program, "-F", "-s", str(size), "-n", str(setup.count(iterations)), f"--output={figure}")
    _, client = run_pair(*setup.pinned(command, command))
    return find_number(r"^ *([\d.]+) *$", client)


def latency(program: str, size: int, setup: Setup) -> float:
    return perftest(setup, program, size, 1_000_000, "latency")


def bandwidth(program: str, size: int, setup: Setup) -> float:
    return perftest(setup, program, size, 200_000, "bandwidth") * MEBIBYTE / 1e9


def message_rate(program: str, setup: Setup) -> float:
    """Millions of 8-byte messages a second."""
    return perftest(setup, program, 8, 1_000_000, "message_rate")


class Unavailable(Exception):
    """This machine does not allow the measurement."""


def across_hosts(setup: Setup, command: Callable[[str], list[str]]) -> float:
    """`command` is given a host's name."""
    if reason := why_not():
        raise Unavailable(reason)
    with network() as net:
        first, second = net.hosts
        server, client = setup.pinned(command(first.name), command(second.name))
        return find_number(r"^ *([\d.]+) *$", run_across(first, server, second, client)[1])


def on_wire(program: str, size: int, figure: str, setup: Setup) -> float:
    words = program, "-F", "-s", str(size), "-n", str(setup.count(100_000)), f"--output={figure}"
    result = across_hosts(setup, lambda host: replace(setup, options=("--netdev", "eth0", "--fabric", host)).served(*words))
    return result * MEBIBYTE / 1e9 if figure == "bandwidth" else result


def plain_udp(figure: str, setup: Setup) -> float:
    return across_hosts(setup, lambda _: [str(setup.bin / "udp"), figure, str(setup.count(100_000))])


def checked(measure: Callable[[Setup], float], setup: Setup) -> float:
    return measure(replace(setup, options=("--check",)))


def ucx_latency(line: str, setup: Setup) -> float:
    command = ["env", *line.split(), "-n", str(setup.count(1_000_000)), "-w", str(setup.count(10_000))]
    _, client = run_pair(*setup.pinned(command, command))
    # The columns are iterations, the median, the mean since the last report, and the mean of the whole run.
    return find_number(r"^Final: +\d+ +\S+ +\S+ +(\S+)", client)


def ceiling(name: str, setup: Setup) -> float:
    command = [str(setup.bin / "ceilings"), name, str(setup.client_core), str(setup.server_core)]
    result = subprocess.run(command, capture_output=True, text=True)
    return find_number(r"^([\d.]+)$", result.stdout + result.stderr)


def post_rate(register: str, list_length: int, setup: Setup) -> float:
    """Millions of requests a second, from two threads whose QPs have a "shared" or a "dedicated" register on mlx5."""
    numbers = list_length, setup.count(5_000_000), setup.client_core, setup.server_core
    launcher = [str(setup.bin / "softhca"), "run", "--adopt", setup.adopt, "--adapter", "mlx5", "--"]
    command = [*launcher, str(setup.bin / "doorbells"), register, *map(str, numbers)]
    # These would change which QPs share.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLX5_")}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    return find_number(r"^([\d.]+)$", result.stdout + result.stderr)


def connections(setup: Setup) -> float:
    """Seconds for 1,000. The program fails if they leave a descriptor or memory behind."""
    launcher = [str(setup.bin / "softhca"), "run", "--adopt", setup.adopt, "--"]
    command = [*launcher, str(setup.bin / "connections"), str(setup.count(1000))]
    result = subprocess.run(command, capture_output=True, text=True)
    return find_number(r"^([\d.]+)$", result.stdout + result.stderr)


def count_system_calls(setup: Setup, command: Sequence[str]) -> float:
    with tempfile.TemporaryDirectory() as directory:
        logs = [Path(directory, end) for end in ("server", "client")]
        run_pair(*setup.pinned(*(["strace", "-f", "-c", "-U", "calls,name", "-o", str(log), *command] for log in logs)))
        return sum(find_number(r"^ *(\d+) total$", log.read_text()) for log in logs)


def system_calls(program: str, messages_per_iteration: int, setup: Setup) -> float:
    """Per message, over all threads of both ends. The difference between two runs leaves out starting and ending."""
    short, long = setup.count(30_000), setup.count(230_000)
    few, many = (count_system_calls(setup, setup.served(program, "-F", "-s", "8", "-n", str(n))) for n in (short, long))
    return (many - few) / ((long - short) * messages_per_iteration)


def status_field(pid: int, name: str) -> str:
    return dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())[name].split()[0]


def blocked_cpu(setup: Setup) -> float:
    """The percentage of a core used by all threads of a server that waits on its channel for a client that stopped."""
    command = setup.served("ibv_rc_pingpong", "-e", "-n", str(2**31 - 1))
    server_command, client_command = setup.pinned(command, command)
    with serving(server_command) as (server, address), started([*client_command, *address]) as client:
        ends = server, client
        wait_until(lambda: int(status_field(server.pid, "voluntary_ctxt_switches")) > 200, "traffic", *ends)
        os.kill(client.pid, signal.SIGSTOP)
        wait_until(lambda: [status_field(end.pid, "State") for end in ends] == ["S", "T"], "silence", *ends)

        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(server.pid, ctypes.byref(clock)) != 0:
            raise Failure("cannot read the server's CPU clock")
        seconds = 2 * setup.effort
        before = time.clock_gettime(clock.value)
        time.sleep(seconds)
        used = time.clock_gettime(clock.value) - before
        if server.status() is not None:
            raise Failure(f"the server did not stay blocked\n{server.describe()}")
        return 100 * used / seconds
