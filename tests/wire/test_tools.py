"""Refusals, captures, the checker, faults and `status`, on the wire."""

import json
import subprocess

from pair import Failure, started, wait_until
from wired import WireTest


class Refusals(WireTest):
    def refusal(self, options):
        command = self.first.enter("softhca", "run", *options.split(), "--", "true")
        result = subprocess.run(command, capture_output=True, text=True)
        self.assertEqual(result.returncode, 2, result.stderr)
        return result.stderr

    def test_each_names_its_cause(self):
        self.net.administer(self.first, "ip link add bare up type veth peer name idle; ip address flush bare")
        self.net.administer(self.first, "ip address add 10.92.0.1/24 dev idle")
        for options, cause in {
            "--netdev eth9": 'no network interface "eth9"; this host has bare, eth0, idle, lo',
            "--netdev bare": "bare has no IP address",
            "--netdev idle": "idle is down",
            "--netdev eth0 --adapter mthca": "mthca is InfiniBand-only",
            "--netdev eth0 --adapter mlx5": "Use mlx5-roce",
            "--netdev eth0 --adapter cxgb3": "cxgb3 speaks iWARP",
            "--netdev eth0 --address 10.0.0.1": "excludes",
            f"--pcap {self.directory}/capture": "--pcap needs --netdev",
        }.items():
            with self.subTest(options):
                self.assertIn(cause, self.refusal(options))

    def test_a_busy_port(self):
        script = "import socket as s, signal; u = s.socket(type=s.SOCK_DGRAM); u.bind(('', 4791)); print('bound'); signal.pause()"
        with started(self.first.enter("python3", "-uc", script)) as holder:
            wait_until(lambda: "bound" in holder.output(), "the port to be taken", holder)
            self.assertIn("UDP port 4791 on eth0 is in use", self.refusal("--netdev eth0"))

    def test_nothing_listens_without_netdev(self):
        with started(self.first.enter("softhca", "run", "--", "stdbuf", "-oL", "ibv_asyncwatch")) as holder:
            wait_until(lambda: "event FD" in holder.output(), "the device to be open", holder)
            self.assertEqual(self.net.administer(self.first, "ss -Htuan"), "")


class Identity(WireTest):
    def test_the_interface_gives_the_gids_and_the_mtu(self):
        self.net.administer(self.first, "ip link set eth0 mtu 1500")
        output = self.call(self.first.enter(*self.served(self.first, "ibv_devinfo -v")))
        for fact in r"link_layer:\s+Ethernet", r"active_mtu:\s+1024", rf"0\]:\s+::ffff:{self.first.ipv4}, RoCE v2", self.first.ipv6:
            self.assertRegex(output, fact)


class Captures(WireTest):
    def test_tshark_decodes_them(self):
        capture = self.directory / "both ends.pcap"
        opcodes = set()
        for command in "ibv_rc_pingpong -g 0 -n 3", "ibv_uc_pingpong -g 2 -n 3", "ib_read_bw -F -n 5", "ib_atomic_lat -F -n 5", "ib_write_bw -F -n 5":
            self.pair(command, f"--pcap '{capture}'")
            fields = ["infiniband.bth.opcode", "_ws.expert.message", "_ws.malformed"]
            tshark = ["tshark", "-r", capture, "-oip.check_checksum:TRUE", "-oudp.check_checksum:TRUE", "-Tfields"]
            lines = subprocess.run(tshark + [f"-e{name}" for name in fields], capture_output=True, text=True, check=True).stdout
            self.assertRegex(lines, r"\A(\d+\t(.Time To Live. only 1)?\t\n)+\Z")
            opcodes.update(int(line.split()[0]) for line in lines.splitlines())
        self.assertEqual(opcodes, {0, 1, 2, 32, 33, 34, 6, 7, 8, 12, 13, 14, 15, 17, 18, 20})


class Observers(WireTest):
    def test_correct_programs_have_no_errors(self):
        self.assertNotIn("ERROR", "".join(self.pair("ibv_rc_pingpong -g 0 -c -n 200", "--check")))
        self.suite("conformance", "Atomics.*:MemoryKinds.*", "--awkward")
        self.suite("conformance", "Atomics.*", "--fault drop,rate=0.01 --time-scale 0.002")

    def test_each_end_says_what_it_can_know(self):
        report = self.directory / "report"
        self.suite("conformance", "*Errors*:*ShortReceives*:Retries.*:Rnr.*", f"--report {report} --fail-on never")
        findings = [json.loads(line) for line in report.read_text().splitlines()]
        for finding, words in (
            ("remote-access", "is denied by QP"),
            ("remote-access", "A peer's RDMA_WRITE"),
            ("no-receive-posted", f"at {self.second.ipv4}"),
            ("receive-too-small", "has room for"),
            ("connection-mismatch", "No answer came from"),
            ("connection-mismatch", "expects 0x"),
        ):
            with self.subTest(words):
                self.assertTrue(any(one["finding"] == finding and words in one["message"] for one in findings))

    def test_faults(self):
        command = "ibv_rc_pingpong -g 0 -c -n 100"
        self.assertIn("link-down", self.pair(command, "--fault link-down,nth=20,for=30ms")[1])
        for fault, status in ("partition,nth=20", 12), ("wc-error,nth=20,status=9", 9), ("wc-error,nth=20,status=10", 10):
            with self.subTest(fault), self.assertRaisesRegex(Failure, rf"Failed status .* \({status}\)"):
                self.pair(command, f"--time-scale 0.01 --fault {fault}")

    def test_status_shows_the_peer_and_the_packets(self):
        command = "rping -{} -a " + self.first.ipv4

        def processes():
            return json.loads(self.call(["softhca", "status", "--json", "--fabric", self.first.name]))

        with started(self.first.enter(*self.served(self.first, command.format("s")))) as server:
            wait_until(lambda: bool(processes()["listeners"]), "a listener", server)
            with started(self.second.enter(*self.served(self.second, command.format("c")))) as client:
                wait_until(lambda: processes()["processes"][0]["wire"]["packets"]["received"] > 100, "traffic", server, client)
                self.assertEqual(processes()["processes"][0]["qps"][0]["peer"]["address"], self.second.ipv4)
