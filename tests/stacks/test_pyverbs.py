"""rdma-core's own Python tests, from the installed python3-pyverbs."""

import re
import subprocess
import unittest
from fnmatch import fnmatchcase
from pathlib import Path

import page
from fabric import new_fabric

HEADING = "rdma-core's Python tests"
UNPACK, *RUNS = re.findall(r"^    (\S.*)", page.SECTIONS[HEADING], re.MULTILINE)
COMMANDS = dict(re.fullmatch(r"softhca run --adapter (\S+) -- (.*)", line).groups() for line in RUNS)

PASS_ON_SOFT_ROCE = set(re.findall(r"^test_.*", Path(__file__).with_name("pass_on_soft_roce.txt").read_text(), re.M))
# A test's name, perhaps its description and whatever it printed, then its result.
RESULT = re.compile(r"^\w+ \(tests\.([\w.]+)\).*? \.\.\. (?:.*?\n)??(ok|skipped|FAIL|ERROR)\b", re.M | re.DOTALL)


class Pyverbs(unittest.TestCase):
    maxDiff = None

    def run_suite(self, adapter):
        """Returns the names of the tests that passed, and the result of each other one."""
        with new_fabric(adapter) as fabric:
            subprocess.run(UNPACK, shell=True, check=True, cwd=fabric.directory)
            # The suite takes a child that crashed for one that passed, so have it say so.
            self.output = fabric.run_to_the_end(f"env PYTHONFAULTHANDLER=1 {COMMANDS[adapter]}")
            counters = fabric.counters()
        results = dict(RESULT.findall(self.output))
        self.assertIn(f"\nRan {len(results)} tests in ", self.output)
        self.assertNotIn("Fatal Python error", self.output)
        passed = {name for name, result in results.items() if result == "ok"}
        self.assertGreater(counters.bytes_crossed, 0)
        return passed, {name: result for name, result in results.items() if name not in passed}

    def test_what_passes_on_soft_roce_passes_on_its_profile(self):
        passed, _ = self.run_suite("rxe")
        self.assertEqual(PASS_ON_SOFT_ROCE - passed, set(), self.output)

    def test_more_pass_on_the_default_adapter_and_the_page_explains_the_rest(self):
        passed, others = self.run_suite("default")
        self.assertGreater(len(passed), len(PASS_ON_SOFT_ROCE))
        for tests, result, reason in page.rows(HEADING):
            for pattern in page.code(tests):
                named = {name for name in [*passed, *others] if fnmatchcase(name.rpartition(".")[2], pattern)}
                self.assertTrue(named, f"no test is named {pattern}")
                if "huge pages" in reason:
                    named -= passed  # some machines have them
                found = {name: others.pop(name, "ok") for name in named}
                self.assertEqual(found, dict.fromkeys(named, result), self.output)
        self.assertEqual(others, {}, f"the page gives no reason for these\n{self.output}")
