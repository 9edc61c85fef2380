"""Whom a served process names to Yama. The call is watched, since the kernel may have no Yama."""

import re

from commands import BUILD, SOFTHCA, CommandTest

PROGRAM = BUILD / "bin/verdict_cases", "idle", "fixed"
MATRIX = "matrix", "--adapter", "default", "--"
ANYONE = "PR_SET_PTRACER_ANY"


class Ptracer(CommandTest):
    def named(self, *arguments, scope=1):
        """Returns the ptracers, with each launcher that is a subreaper as its number among those."""
        setting = f"mount -t tmpfs none /proc/sys/kernel && cd /proc/sys/kernel && mkdir yama && echo {scope} >yama/ptrace_scope"
        watch = "strace", "-f", "--seccomp-bpf", "-e", "trace=prctl", "-o", "calls"
        self.call("unshare", "-Urm", "sh", "-c", f'({setting}) && exec "$@"', "-", *watch, SOFTHCA, *arguments, status=None)
        calls = (self.directory / "calls").read_text()
        launchers = list(dict.fromkeys(re.findall(r"(?m)^(\d+) +prctl\(PR_SET_CHILD_SUBREAPER", calls)))
        named = re.findall(r"PR_SET_PTRACER, (\w+)", calls)
        return {launchers.index(pid) if pid in launchers else pid for pid in named}

    def test_matrix_and_sweep_name_themselves_alone(self):
        self.assertEqual(self.named(*MATRIX, *PROGRAM), {0})
        self.assertEqual(self.named("sweep", "--", *PROGRAM), {0})

    def test_nested_runs(self):
        self.assertEqual(self.named(*MATRIX, SOFTHCA, "run", "--node", "b", *PROGRAM), {0})
        self.assertEqual(self.named(*MATRIX, SOFTHCA, "run", "--isolated", *PROGRAM), {0})
        self.assertEqual(self.named(*MATRIX, SOFTHCA, *MATRIX, *PROGRAM), {1})

    def test_a_fabric_that_others_may_be_on(self):
        self.assertEqual(self.named("run", *PROGRAM), {ANYONE})
        self.assertEqual(self.named(*MATRIX, SOFTHCA, "run", "--fabric", "shared", *PROGRAM), {ANYONE})

    def test_another_pid_namespace_names_its_first_process(self):
        self.assertEqual(self.named(*MATRIX, "unshare", "-pf", *PROGRAM), {"1"})

    def test_nobody_in_a_program_with_no_region_and_no_qp(self):
        self.assertEqual(self.named("run", "ibv_devinfo"), set())
        self.assertIn("exited with 0", (self.directory / "calls").read_text())

    def test_nobody_where_that_would_not_help(self):
        for scope in 0, 2:
            self.assertEqual(self.named("run", *PROGRAM, scope=scope), set())
