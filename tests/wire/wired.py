"""Test cases with hosts, each on a fabric of its own."""

import os
import shlex
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from hosts import network, run_across, why_not
from pair import finish, started

BIN = Path(os.environ["BUILD_DIR"]).resolve() / "bin"


class WireTest(unittest.TestCase):
    hosts = 2

    def setUp(self):
        if reason := why_not():
            self.skipTest(reason)
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        settings = {"PATH": f"{BIN}:{os.environ['PATH']}", "SOFTHCA_RUNTIME_DIR": str(self.directory / "run")}
        self.enterContext(mock.patch.dict(os.environ, settings))
        self.net = self.enterContext(network(self.hosts))
        self.first, self.second = self.net.hosts[:2]

    @staticmethod
    def served(host, command, options=""):
        words = f"softhca run --netdev eth0 --fabric {host.name} {options} -- {command}"
        return shlex.split(words)

    def call(self, command):
        with started(command) as process:
            finish(process)
            return process.output()

    def pair(self, command, options=""):
        """Returns what the server and the client printed."""
        server, client = (self.served(host, command, options) for host in (self.first, self.second))
        outputs = run_across(self.first, server, self.second, client)
        self.assertNotIn("invalid data", "".join(outputs))
        return outputs

    def suite(self, program, pattern, options=""):
        """A GoogleTest program on the first host, with its peers on the second."""
        peers = shlex.join(self.second.enter("env", f"SOFTHCA_FABRIC={self.second.name}"))
        command = self.served(self.first, f"{program} --gtest_brief=1 --gtest_filter={pattern}", options)
        output = self.call(self.first.enter("env", f"SOFTHCA_TEST_PEER_HOST={peers}", *command))
        self.assertRegex(output, r"PASSED  \] [1-9]")
        self.assertNotIn("SKIPPED", output)
