"""perftest on Linux's Soft-RoCE and on softhca, both inside one guest of scripts/rxe-vm."""

import platform
import re
import shutil
import subprocess
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from measures import ADOPTING_MODE, DEFAULT_MODE, MEBIBYTE, ONLY_NUMBER, Setup, Unavailable, perftest_words
from pair import Failure

HERE = Path(__file__).resolve().parent
# rxe-vm's status when it could not start a guest.
NO_GUEST = 125
RXE = "rxe"
# In the order of their runs: what is divided by stands between the other two.
DEVICES = DEFAULT_MODE, RXE, ADOPTING_MODE
# The size, the figure, and the iterations on Soft-RoCE and on softhca.
PROGRAMS = {"ib_send_lat": (8, "latency", 5000, 20_000), "ib_write_bw": (65536, "bandwidth", 300, 3000)}


def command_for(program: str, device: str, setup: Setup) -> list[str]:
    size, figure, on_rxe, on_softhca = PROGRAMS[program]
    if device == RXE:
        return [*perftest_words(program, size, setup.count(on_rxe), figure), "-d", "rxe0", "-x", "1"]
    launched = replace(setup, adopt=device).served(*perftest_words(program, size, setup.count(on_softhca), figure))
    # The guest splits its commands at spaces, which the build's path may have.
    return ["bin/softhca", *launched[1:]]


@cache
def run_all(setup: Setup) -> dict[tuple[int, str, str], float]:
    """One boot serves every round."""
    if platform.machine() != "x86_64" or not shutil.which("qemu-system-x86_64"):
        raise Unavailable("the guest needs an x86-64 machine with QEMU; run scripts/install-deps bench")
    runs = [(number, program, device) for number in range(setup.rounds) for program in PROGRAMS for device in DEVICES]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "bin").symlink_to(setup.bin)
        Path(directory, "jobs").write_text("".join(" ".join(command_for(*run[1:], setup)) + "\n" for run in runs))
        limit = str(60 + 30 * setup.rounds)
        command = [str(HERE.parent / "scripts/rxe-vm"), "--timeout", limit, "--", str(HERE / "in-guest"), "jobs"]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if result.returncode == NO_GUEST:
        raise Unavailable(result.stderr.strip())
    figures = re.findall(ONLY_NUMBER, result.stdout, re.MULTILINE)
    if result.returncode != 0 or len(figures) != len(runs):
        raise Failure(f"the guest ended with status {result.returncode}\n{result.stdout}{result.stderr}")
    return dict(zip(runs, map(float, figures)))


def figure_on(device: str, program: str, setup: Setup) -> float:
    figure = run_all(replace(setup, round=0, adopt=DEFAULT_MODE))[setup.round, program, device]
    return figure * MEBIBYTE / 1e9 if PROGRAMS[program][1] == "bandwidth" else figure


def soft_roce(program: str, setup: Setup) -> float:
    return figure_on(RXE, program, setup)


def in_guest(program: str, setup: Setup) -> float:
    return figure_on(setup.adopt, program, setup)
