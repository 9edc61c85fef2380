"""softhca doctor tries things, and says why they fail."""

import os
import re
import shutil
from pathlib import Path

from launcher import PROGRAMS, REFUSE, SOFTHCA, LauncherTest


def tiers(result):
    rows = re.findall(r"tier (\d), (?:progress thread|\S+) +(.*)", result.stdout)
    return {int(tier): finding for tier, finding in rows}


class Machine(LauncherTest):
    def test_every_tier_works_and_nothing_is_left(self):
        self.assertEqual(tiers(self.softhca("doctor")), {1: "works", 2: "works", 3: "works"})
        self.assertEqual(list(self.runtime.iterdir()), [])

    def test_seccomp_takes_the_second_tier_only(self):
        found = tiers(self.call(REFUSE, "process_vm", "--", SOFTHCA, "doctor"))
        self.assertRegex(found.pop(2), "unavailable: process_vm_readv: Operation not permitted.*seccomp")
        self.assertEqual(found, {1: "works", 3: "works"})

    def test_a_file_size_limit_takes_the_first_tier_only(self):
        found = tiers(self.call("prlimit", f"--fsize={2**30}", SOFTHCA, "doctor"))
        self.assertIn("ulimit -f unlimited", found.pop(1))
        self.assertEqual(found, {2: "works", 3: "works"})

    def test_no_segments_means_no_tier(self):
        result = self.call("prlimit", "--fsize=0", SOFTHCA, "doctor", status=1)
        self.assertIn("File too large", result.stdout)
        self.assertEqual(set(tiers(result).values()), {"unavailable: processes cannot share segments"})

    def test_tier_1_is_tried_although_it_is_not_in_use(self):
        result = self.softhca("run", SOFTHCA, "doctor")
        self.assertIn("SOFTHCA_ADOPT=never", result.stdout)
        self.assertEqual(tiers(result)[1], "works")

    def test_an_unsafe_fabric_directory(self):
        self.runtime.mkdir(0o700)
        (self.runtime / "f").symlink_to(self.directory)
        output = self.softhca("doctor", status=1, SOFTHCA_FABRIC="f").stdout
        self.assertRegex(output, "fabric directory +unusable: .*/f is a symbolic link")

    def test_a_bad_inherited_setting(self):
        self.assertIn("not a node name", self.softhca("doctor", status=1, SOFTHCA_NODE="a/b").stdout)

    def test_real_adapters_are_listed(self):
        self.assertIn("none to hide", self.softhca("doctor", SYSFS_PATH=str(self.directory)).stdout)
        for name in "mlx5_1", "hfi1_0":
            (self.directory / "class/infiniband" / name).mkdir(parents=True)
        output = self.softhca("doctor", SYSFS_PATH=str(self.directory)).stdout
        self.assertEqual(re.findall(r"(\S+) +hidden", output), ["hfi1_0", "mlx5_1"])


class Program(LauncherTest):
    def test_those_that_can_be_served(self):
        loader = re.search(r"/\S+/ld-linux\S+", self.call("ldd", "/bin/true").stdout)[0]
        for program in "ibv_devinfo", loader, self.file("script", "#!/usr/bin/env sh\n"), self.file("bare", "true\n"):
            self.assertIn('" can be served', self.softhca("doctor", program).stdout)

    def test_those_that_cannot(self):
        os.mkfifo(self.directory / "fifo", 0o755)
        causes = {
            PROGRAMS / "static": "statically linked",
            self.foreign_program(): "another architecture",
            self.file("musl", Path("/bin/true").read_bytes().replace(b"/ld-linux", b"/ld-musl-")): "another C library",
            self.file("loop", "#!./loop\n"): "too many #! lines",
            self.file("orphan", "#!/missing\n"): '"/missing" cannot be executed',
            self.file("plain", "true", 0o644): "Permission denied",
            self.file("rubbish", b"\1\0\2"): "neither an ELF program nor a script",
            "./fifo": "not a regular file",
            "no-such-program": "not found",
        }
        for program, cause in causes.items():
            self.assertRegex(self.softhca("doctor", program, status=1).stdout, f"cannot be served: .*{cause}")

    def test_setuid_is_judged_as_the_loader_does(self):
        su = shutil.which("su")
        # Where the loader obeys the environment, this variable makes it print the auxiliary vector.
        secure = "AT_SECURE" not in self.call(su, "--version", LD_SHOW_AUXV="1").stdout
        self.assertIn("is setuid", self.softhca("doctor", su, status=int(secure)).stdout)
