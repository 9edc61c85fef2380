"""The table that scripts/bench prints. To add a row, add it to ROWS."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from measures import (
    Setup,
    bandwidth,
    blocked_cpu,
    ceiling,
    checked,
    connections,
    latency,
    message_rate,
    on_wire,
    plain_udp,
    post_rate,
    system_calls,
    ucx_latency,
)

Measure = Callable[[Setup], float]


@dataclass(frozen=True)
class Peer:
    name: str
    measure: Measure
    # It is softhca too, so it is measured on each tier.
    has_tiers: bool = False


@dataclass(frozen=True)
class Goal:
    """Bounds on a row's ratio, or on its figure if it has no peer, as printed."""

    at_least: float = -math.inf
    at_most: float = math.inf
    adopt: str = "auto"


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    measure: Measure
    peer: Peer | None = None
    goal: Goal | None = None


PUT_LAT = Peer("UCX `put_lat`", partial(ucx_latency, "ucx_perftest -t put_lat -x posix -d memory -s 8"))
TAG_LAT = Peer("UCX `tag_lat`", partial(ucx_latency, "UCX_TLS=posix,cma ucx_perftest -t tag_lat -s 8"))
CACHE_LINE = Peer("a cache line", partial(ceiling, "cache-line"))
MEMCPY = Peer("`memcpy`", partial(ceiling, "memcpy"))
PROCESS_VM = Peer("`process_vm_writev`", partial(ceiling, "process_vm_writev"))


def latency_row(program: str, peer: Peer, goal: Goal | None = None) -> Row:
    return Row(f"`{program}`, 8 B", "µs", partial(latency, program, 8), peer, goal)


def bandwidth_row(program: str, peer: Peer, goal: Goal) -> Row:
    return Row(f"`{program}`, 64 KiB", "GB/s", partial(bandwidth, program, 65536), peer, goal)


def system_call_row(program: str, messages_per_iteration: int) -> Row:
    measure = partial(system_calls, program, messages_per_iteration)
    return Row(f"system calls per message, `{program}`", "", measure, goal=Goal(at_most=0))


def doorbell_row(posts: str, list_length: int) -> Row:
    dedicated = Peer("dedicated doorbells", partial(post_rate, "dedicated", list_length))
    return Row(f"a shared doorbell, {posts}", "M/s", partial(post_rate, "shared", list_length), dedicated)


def checker_row(name: str, unit: str, measure: Measure, goal: Goal) -> Row:
    return Row(f"`--check`, {name}", unit, partial(checked, measure), Peer("no checker", measure, has_tiers=True), goal)


def wire_row(program: str, size: int, figure: str, goal: Goal) -> Row:
    name = f"between hosts, `{program}`, " + (f"{size} B" if size < 1024 else f"{size // 1024} KiB")
    unit = "µs" if figure == "latency" else "GB/s"
    return Row(name, unit, partial(on_wire, program, size, figure), Peer("plain UDP", partial(plain_udp, figure)), goal)


ROWS = [
    latency_row("ib_write_lat", PUT_LAT, Goal(at_most=3)),
    latency_row("ib_write_lat", CACHE_LINE),
    latency_row("ib_send_lat", TAG_LAT, Goal(at_most=2)),
    bandwidth_row("ib_write_bw", MEMCPY, Goal(at_least=0.6)),
    bandwidth_row("ib_read_bw", MEMCPY, Goal(at_least=0.6)),
    bandwidth_row("ib_send_bw", MEMCPY, Goal(at_least=0.6)),
    bandwidth_row("ib_write_bw", PROCESS_VM, Goal(at_least=0.8, adopt="never")),
    system_call_row("ib_write_lat", 2),
    system_call_row("ib_send_lat", 2),
    Row("CPU while blocked on a channel", "%", blocked_cpu, goal=Goal(at_most=0)),
    Row("1,000 connections made and closed", "s", connections, goal=Goal(at_most=5)),
    doorbell_row("single posts", 1),
    doorbell_row("lists of 16", 16),
    checker_row("`ib_send_lat`, 8 B", "µs", partial(latency, "ib_send_lat", 8), Goal(at_most=2)),
    checker_row("`ib_write_bw`, 8 B", "M/s", partial(message_rate, "ib_write_bw"), Goal(at_least=0.5)),
    checker_row("`ib_write_bw`, 64 KiB", "GB/s", partial(bandwidth, "ib_write_bw", 65536), Goal(at_least=0.25)),
    wire_row("ib_send_lat", 8, "latency", Goal(at_most=1.5)),
    wire_row("ib_write_bw", 65536, "bandwidth", Goal(at_least=0.6)),
]
