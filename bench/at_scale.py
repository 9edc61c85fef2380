"""The figures of large jobs, which run on two cores within the limits of a default container."""

import re
from functools import cache

from confined import confined, why_not_confined
from measures import ONLY_NUMBER, Setup, Unavailable, find_number, output_of
from pair import Failure, started, wait_until

RANKS = 8
# With two slots, Open MPI knows that its ranks must yield, whatever the machine has.
MPIRUN = f"mpirun -n {RANKS} -H localhost:2 --oversubscribe --bind-to none --allow-run-as-root --mca oob_tcp_if_include lo"
OWN_SHARED_MEMORY = "--mca pml ob1 --mca btl self,vader"
STACKS = {
    "UCX": "--mca btl self --mca pml ucx --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any "
    "-x UCX_TLS=rc_verbs,ud_verbs,self",
    "libfabric": "--mca btl self --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include verbs;ofi_rxm",
}
COUNTER = "/sys/class/infiniband/softhca0/ports/1/counters/port_rcv_{}"
BYTES_PER_COUNT = 4


def figures_of(setup: Setup, command: list[str]) -> dict[str, float]:
    if reason := why_not_confined():
        raise Unavailable(reason)
    output = output_of(confined("taskset", "-c", f"{setup.server_core},{setup.client_core}", *command))
    return {name: float(figure) for name, figure in re.findall(r"^(\w+) (-?[\d.]+)$", output, re.MULTILINE)}


@cache
def run_job(job: str, size: int, setup: Setup) -> dict[str, float]:
    return figures_of(setup, setup.launched(str(setup.bin / "scale"), job, str(min(size, setup.count(size)))))


def job_figure(job: str, size: int, names: tuple[str, ...], setup: Setup) -> float:
    """The sum of those figures of a job of bench/scale."""
    return sum(run_job(job, size, setup)[name] for name in names)


def allreduce_words(options: str, size: int, setup: Setup) -> list[str]:
    milliseconds = setup.count(250)
    return [*MPIRUN.split(), *options.split(), str(setup.bin / "allreduce"), str(size), str(milliseconds)]


@cache
def allreduce_without_adapter(size: int, setup: Setup) -> float:
    return figures_of(setup, allreduce_words(OWN_SHARED_MEMORY, size, setup))["sum_us"]


def allreduce(options: str, size: int, setup: Setup) -> float:
    """Microseconds. It fails unless the port has counted a message of every sum, and its bytes, for every rank."""
    # An adapter and its counters last only while a process has it open.
    with started(["stdbuf", "-oL", *setup.launched("ibv_asyncwatch")]) as holder:
        wait_until(lambda: "async event FD" in holder.output(), "the device to be open", holder)
        figures = figures_of(setup, setup.launched(*allreduce_words(options, size, setup)))
        packets, counts = (
            find_number(ONLY_NUMBER, output_of(setup.launched("cat", COUNTER.format(name)))) for name in ("packets", "data")
        )
    results = RANKS * figures["sums"]
    if packets < results or counts * BYTES_PER_COUNT < results * size:
        raise Failure(
            f"the ranks reached each other another way: they got {results:.0f} results of {size} B, "
            f"and the port {packets:.0f} packets and {counts * BYTES_PER_COUNT:.0f} B"
        )
    return figures["sum_us"]
