"""A long wait is an error only if it never ends."""

import signal
from concurrent.futures import ThreadPoolExecutor

from commands import BUILD, CommandTest

CASES = BUILD / "bin/verdict_cases"


class Waits(CommandTest):
    def severities(self, case, status, *options):
        errors = self.softhca("run", "--isolated", "--report", case, *options, CASES, case, "bug", status=status).stderr
        self.assertEqual("ERROR" in errors, status != 0, errors)
        return [finding["severity"] for finding in self.findings(case)]

    def delivered_late(self):
        self.assertEqual(self.severities("delivered_late", 0, "--halt"), ["warning"])

    def never_delivered(self, case):
        self.assertEqual(self.severities(case, 66), ["warning", "error"])

    def known_to_be_endless(self):
        self.assertEqual(self.severities("nobody_can_acknowledge", -signal.SIGTRAP, "--halt"), ["error"])

    def ended_by_a_script(self):
        script = '"$0" waits_for_ever bug & until test -s killed; do sleep 0.05; done; kill -KILL $!'
        errors = self.softhca("run", "--isolated", "--report", "killed", "sh", "-c", script, CASES, status=66).stderr
        self.assertRegex(errors, r"ERROR: no-receive-posted at harness.c:\d+ in post: the wait never ended")

    def test_each_ending(self):
        checks = [(self.delivered_late,), (self.known_to_be_endless,), (self.ended_by_a_script,)]
        checks += [(self.never_delivered, f"{ending}_while_waiting") for ending in ("destroyed", "exits", "vanishes")]
        # Each takes 2 s.
        with ThreadPoolExecutor(len(checks)) as pool:
            runs = [(check, pool.submit(*check)) for check in checks]
        for check, run in runs:
            with self.subTest(check):
                run.result()
