"""What the launcher's tests share."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

BUILD = Path(os.environ["BUILD_DIR"]).resolve()
SOURCE = Path(__file__).resolve().parents[2]
SOFTHCA = BUILD / "bin/softhca"
REFUSE = BUILD / "bin/refuse"
LIBRARY = BUILD / "lib/softhca/libsofthca.so"
HOOKS = BUILD / "lib/softhca/libsofthca-hooks.so"
PROGRAMS = BUILD / "tests/launcher"
TIMEOUT = 120


class LauncherTest(unittest.TestCase):
    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()
        self.runtime = self.directory / "runtime"
        self.environment = {"PATH": os.environ["PATH"], "SOFTHCA_RUNTIME_DIR": str(self.runtime)}

    def call(self, *command, status=0, stdin="", **variables):
        """Runs a command in the test's directory, with further environment variables, and checks its status."""
        result = subprocess.run(
            command,
            cwd=self.directory,
            env=self.environment | variables,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        if status is not None:
            self.assertEqual(result.returncode, status, f"{command}\n{result.stdout}{result.stderr}")
        return result

    def softhca(self, *arguments, **options):
        return self.call(SOFTHCA, *arguments, **options)

    def variables(self, *command, **options):
        """The environment that `command` gives to a program named after it."""
        entries = self.call(*command, "env", "-0", **options).stdout.split("\0")
        return dict(entry.split("=", 1) for entry in entries if entry)

    def file(self, name, content, mode=0o755):
        path = self.directory / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(mode)
        return path

    def foreign_program(self):
        program = bytearray(Path("/bin/true").read_bytes())
        # e_machine: the PDP-11, which no binfmt_misc emulator claims.
        program[18:20] = (65).to_bytes(2, "little")
        return self.file("foreign", bytes(program))
