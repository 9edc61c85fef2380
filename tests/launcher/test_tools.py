"""Debuggers and checkers work on a served program, and find no fault in a correct one."""

from launcher import PROGRAMS, REFUSE, SOFTHCA, LauncherTest

RUN = [SOFTHCA, "run", "--"]
NEVER = [SOFTHCA, "run", "--adopt", "never", "--"]
TIERS = {1: RUN, 2: NEVER, 3: [REFUSE, "process_vm", "--", *NEVER]}


class Checkers(LauncherTest):
    def check(self, command, report):
        for tier, launch in TIERS.items():
            for ends in "processes", "threads":
                with self.subTest(tier=tier, ends=ends):
                    result = self.call(*launch, *command, ends)
                    self.assertEqual((result.stdout, result.stderr), ("exchanged\n", ""))
        self.assertIn(report, self.call(*RUN, *command, "processes", "mistake", status=None).stderr)

    def test_valgrind(self):
        valgrind = ["valgrind", "--quiet", "--leak-check=full", "--error-exitcode=9"]
        self.check([*valgrind, PROGRAMS / "exchange"], "Invalid read")

    def test_address_sanitizer(self):
        self.check([PROGRAMS / "exchange_asan"], "AddressSanitizer: heap-use-after-free")

    def test_thread_sanitizer(self):
        # GCC 12's runtime cannot start under the wider address randomisation of some kernels.
        self.check(["setarch", "-R", PROGRAMS / "exchange_tsan"], "ThreadSanitizer: heap-use-after-free")


class Gdb(LauncherTest):
    def check(self, before, between):
        steps = ["set breakpoint pending on", "break ibv_create_qp", "run", "backtrace", "delete", "continue"]
        gdb = ["gdb", "-nx", "-batch", *(word for step in steps for word in ("-ex", step)), "--args"]
        output = self.call(*before, *gdb, *between, PROGRAMS / "exchange", "threads").stdout
        self.assertRegex(output, r"#0 .*ibv_create_qp")
        self.assertRegex(output, r"#\d+ .*converse .*exchange\.cpp")
        self.assertIn("exchanged\n", output)
        self.assertIn("exited normally", output)

    def test_gdb_under_softhca(self):
        self.check(RUN, [])

    def test_softhca_under_gdb(self):
        self.check([], RUN)
