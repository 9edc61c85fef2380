"""What the packaging tests share."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

BUILD = Path(os.environ["BUILD_DIR"]).resolve()
SOURCE = Path(__file__).resolve().parents[2]
SOFTHCA = BUILD / "bin/softhca"
CMAKE = Path(os.environ["CMAKE"])
CTEST = CMAKE.with_name("ctest")
CPACK = CMAKE.with_name("cpack")
TIMEOUT = 120


def squeezed(text):
    return " ".join(text.split())


class InstallationTest(unittest.TestCase):
    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()
        self.runtime = self.directory / "runtime"
        self.environment = {"PATH": os.environ["PATH"], "SOFTHCA_RUNTIME_DIR": str(self.runtime)}

    def call(self, *command, status=0, **variables):
        """Runs a command in the test's directory, checks its status, and returns what it wrote to both streams."""
        # Unlike subprocess, timeout ends the command's children too.
        result = subprocess.run(
            ["timeout", str(TIMEOUT), *command],
            cwd=self.directory,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.assertEqual(result.returncode, status, f"{command}\n{result.stdout}")
        return result.stdout

    def write(self, name, text, mode=0o644):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
        return path

    def install(self, name="prefix"):
        # Naming the component keeps the manifest of a real installation from being overwritten.
        self.call(CMAKE, "--install", BUILD, "--prefix", "stage", "--component", "Unspecified")
        return (self.directory / "stage").rename(self.directory / name)

    def pack(self, generator, pattern):
        # A packer's umask must not reach the package.
        command = [CPACK, "--config", BUILD / "CPackConfig.cmake", "-G", generator, "-B", self.directory / "packed"]
        self.call("sh", "-c", 'umask 077 && exec "$@"', "sh", *command)
        [package] = (self.directory / "packed").glob(pattern)
        return package

    def checkout(self):
        """A checkout whose build compiles nothing, and gives what this one has built."""
        self.write("softhca/scripts/demo", (SOURCE / "scripts/demo").read_text(), 0o755)
        self.write("softhca/scripts/install-deps", '#!/bin/sh\necho "install-deps $*"\n', 0o755)
        self.write(
            "softhca/CMakeLists.txt",
            f"""cmake_minimum_required(VERSION 3.22)
            project(softhca NONE)
            add_custom_target(built ALL ln -sfn [[{BUILD}/bin]] bin VERBATIM)
            install(CODE "set(CMAKE_INSTALL_COMPONENT Unspecified)")
            install(SCRIPT [[{BUILD}/cmake_install.cmake]])""",
        )
        return self.directory / "softhca"

    def check_demo(self, output):
        self.assertRegex(output, r"hca_id:\s*softhca0\n")
        self.assertIn("100 iters in", output)
        self.assertEqual(output.count("Device         : softhca0\n"), 2, output)
        self.assertRegex(output, r"\n 65536 +\d+ +[\d.]+ +[\d.]+")
        self.assertNotIn("softhca:", output)
        self.assertTrue(output.endswith("The demo passed.\n"), output)
