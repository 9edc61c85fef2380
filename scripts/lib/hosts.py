"""Hosts for the tests and the benchmarks: network namespaces on a bridge, which an ordinary user can create."""

import contextlib
import os
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pair import Failure, finish, listening, started, wait_until

ADMIN_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
NAMESPACES = ["--map-current-user", "--net", "--uts"]
PORT = 18515


def why_not() -> str:
    """Empty if this user can create hosts."""
    command = ["unshare", *NAMESPACES, "--keep-caps", "unshare", *NAMESPACES, "--keep-caps"]
    command += ["env", f"PATH={ADMIN_PATH}", "sh", "-c", "ip link add type bridge && ip link add type veth"]
    result = subprocess.run(command, capture_output=True, text=True)
    return "" if result.returncode == 0 else f"this user cannot create network namespaces: {result.stderr.strip()}"


@dataclass(frozen=True)
class Host:
    number: int
    pid: int

    @property
    def name(self) -> str:
        return f"host{self.number}"

    @property
    def ipv4(self) -> str:
        return f"10.91.0.{self.number}"

    @property
    def ipv6(self) -> str:
        return f"fd91::{self.number}"

    def enter(self, *command: str) -> list[str]:
        """The command runs with no capability. It can be started from outside, or from the first host."""
        return ["nsenter", f"--target={self.pid}", "--user", "--net", "--uts", "--preserve-credentials", *command]


class Network:
    """The first host's user namespace owns those of the others, so that its programs can start programs on them."""

    def __init__(self, shell: "subprocess.Popen[str]", count: int, mtu: int) -> None:
        self._shell = shell
        self._switch = self._new_namespace()
        self.hosts = [Host(1, shell.pid), *(Host(number, self._new_namespace()) for number in range(2, count + 1))]
        self.at_switch("ip link add bridge0 up type bridge mcast_snooping 0")
        for host in self.hosts:
            self.at_switch(
                f"ip link add {host.name} mtu {mtu} up master bridge0 type veth peer eth0 mtu {mtu} netns {host.pid}"
            )
            self.administer(
                host,
                f"hostname {host.name}; ip link set lo up; ip link set eth0 addrgenmode none; ip link set eth0 up;"
                f"ip address add {host.ipv4}/24 dev eth0; ip address add {host.ipv6}/64 dev eth0 nodad",
            )
        # The kernel takes up to a second to notice a carrier, unless it is asked.
        for host in self.hosts:
            self.administer(host, "until ip link show eth0 | grep -q 'state UP'; do :; done")
            self.at_switch(f"until ip link show {host.name} | grep -q 'state UP'; do :; done")

    def _run(self, script: str) -> str:
        assert self._shell.stdin and self._shell.stdout
        print(f"{{ {script}\n}} 2>&1 </dev/null; echo; echo finished.", file=self._shell.stdin, flush=True)
        lines: list[str] = []
        while not (line := self._shell.stdout.readline()).startswith("finished."):
            if not line:
                raise Failure(f"{script}\n{''.join(lines)}")
            lines.append(line)
        return "".join(lines).strip()

    def _new_namespace(self) -> int:
        holder = "setpriv --pdeathsig KILL sh -c 'echo $$; exec sleep infinity >/dev/null 2>&1'"
        return int(self._run(f"read -r pid < <(exec unshare {shlex.join(NAMESPACES)} {holder}); echo $pid"))

    def _within(self, pid: int, script: str) -> str:
        return self._run(f"nsenter --target={pid} --net --uts sh -ec {shlex.quote(script)} || exit")

    def administer(self, host: Host, script: str) -> str:
        return self._within(host.pid, script)

    def at_switch(self, script: str) -> str:
        return self._within(self._switch, script)

    def drop(self, rule: str) -> None:
        """The bridge drops the RoCE packets that match this nftables expression, in place of any that it dropped."""
        chain = f"type filter hook forward priority 0; udp dport 4791 {rule} counter drop;"
        self.at_switch(f"nft 'flush ruleset; table bridge lossy {{ chain packets {{ {chain} }}; }}'")

    def dropped(self) -> int:
        return int(self.at_switch("nft list ruleset").split("counter packets ")[1].split()[0])


@contextlib.contextmanager
def network(count: int = 2, mtu: int = 9000) -> Iterator[Network]:
    """All of it goes when the shell that holds it reads the end of its input."""
    command = ["unshare", *NAMESPACES, "--keep-caps", "env", "-i", f"PATH={ADMIN_PATH}", "bash"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell:
        yield Network(shell, count, mtu)


def run_across(first: Host, server: Sequence[str], second: Host, client: Sequence[str]) -> tuple[str, str]:
    """As run_pair, on two hosts."""
    with started(first.enter(*server, "-p", str(PORT))) as one:
        wait_until(lambda: listening(PORT, Path(f"/proc/{first.pid}/net")), "the server to listen", one)
        with started(second.enter(*client, "-p", str(PORT), first.ipv4)) as other:
            finish(one, other)
            return one.output(), other.output()
