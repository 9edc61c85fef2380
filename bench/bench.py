"""Measures softhca against UCX and the machine's ceilings, and prints a Markdown table. See docs/performance.md."""

import argparse
import math
import os
import platform
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from measures import Setup, Unavailable
from pair import Failure
from rows import ROWS, Goal, Row

MODES = {"auto": "default", "never": "`--adopt never`"}
HEADINGS = ["measure", "against", *MODES.values(), "goal"]
QUICK_EFFORT = 0.002

Round = dict[str, float]


def take_round(row: Row, setup: Setup) -> Round:
    # A virtual machine's cores move, and figures with them. So the peer runs between the two runs that it divides.
    figures = {"auto": row.measure(replace(setup, adopt="auto"))}
    if row.peer:
        figures["peer"] = row.peer.measure(setup)
    figures["never"] = row.measure(replace(setup, adopt="never"))
    if row.peer and row.peer.has_tiers:
        figures["peer never"] = row.peer.measure(replace(setup, adopt="never"))
    return figures


def score(row: Row, rounds: list[Round], mode: str) -> float:
    """The median ratio, or the median figure if there is no peer, rounded as it is printed."""
    if row.peer:
        return round(median(figures[mode] / figures.get(f"peer {mode}", figures["peer"]) for figures in rounds), 2)
    # Adding zero turns -0.0 into 0.0.
    return round(median(figures[mode] for figures in rounds), 3) + 0


def describe_goal(goal: Goal, unit: str, reached: float) -> str:
    bound = f"at most {goal.at_most:g}" if math.isfinite(goal.at_most) else f"at least {goal.at_least:g}"
    mode = "" if goal.adopt == "auto" else f" with {MODES[goal.adopt]}"
    outcome = "met" if goal.at_least <= reached <= goal.at_most else "**missed**"
    return f"{bound} {unit}".strip() + f"{mode}: {outcome}"


def cells(row: Row, rounds: list[Round]) -> list[str]:
    def figure(key: str) -> str:
        return f"{median(figures[key] for figures in rounds):.3g} {row.unit}"

    if row.peer:
        against = f"{row.peer.name}, {figure('peer')}"
        results = [f"{score(row, rounds, mode):.2f} × ({figure(mode)})" for mode in MODES]
    else:
        against = ""
        results = [f"{score(row, rounds, mode):.3f} {row.unit}".strip() for mode in MODES]
    unit = "×" if row.peer else row.unit
    goal = describe_goal(row.goal, unit, score(row, rounds, row.goal.adopt)) if row.goal else ""
    return [row.name, against, *results, goal]


def describe_run(setup: Setup, rounds: int) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, cores {setup.server_core} and {setup.client_core} of "
        f"{os.cpu_count()}, Linux {platform.release()}. "
        + (f"Median of {rounds}." if setup.effort == 1 else "Shortened runs: the figures mean nothing.")
    )


def parse_arguments() -> argparse.Namespace:
    allowed = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=5, help="how many rounds to take the median of (default 5)")
    parser.add_argument("--cores", type=int, nargs=2, default=allowed[:2], metavar=("SERVER", "CLIENT"))
    parser.add_argument("--only", default="", metavar="TEXT", help="only the rows whose name contains TEXT")
    parser.add_argument("--quick", action="store_true", help="one very short round, to see that everything runs")
    arguments = parser.parse_args()
    if len(set(arguments.cores).intersection(allowed)) != 2:
        parser.error(f"this needs two cores, out of {allowed}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not any(arguments.only in row.name for row in ROWS):
        parser.error(f"no row's name contains {arguments.only!r}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    rounds = 1 if arguments.quick else arguments.rounds
    setup = Setup(arguments.bin, arguments.cores[0], arguments.cores[1], QUICK_EFFORT if arguments.quick else 1)
    print(describe_run(setup, rounds), end="\n\n")
    print("|", " | ".join(HEADINGS), "|")
    print("|---" * len(HEADINGS) + "|", flush=True)
    failed = False
    with tempfile.TemporaryDirectory() as runtime:
        os.environ["SOFTHCA_RUNTIME_DIR"] = runtime
        for row in (row for row in ROWS if arguments.only in row.name):
            try:
                print("|", " | ".join(cells(row, [take_round(row, setup) for _ in range(rounds)])), "|", flush=True)
            except Unavailable as reason:
                print(f"bench: skipped {row.name}: {reason}", file=sys.stderr)
            except Failure as failure:
                print(f"bench: cannot measure {row.name}: {failure}", file=sys.stderr)
                failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
