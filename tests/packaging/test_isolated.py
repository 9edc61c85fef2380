"""`softhca run --isolated`: tests that all listen on one connection-manager port do not meet."""

import fcntl
import json

from installation import BUILD, CMAKE, CTEST, SOFTHCA, InstallationTest
from pair import finish, started, wait_until

SERVER = BUILD / "examples/tutorial/server"
CLIENT = BUILD / "examples/tutorial/client"
TESTS = 16

# No client starts until the gate opens, so all the servers hold the port at once. Each must get its own client's note.
HELD_AT_THE_GATE = """set -eu
timeout 100 "$1" 127.0.0.1 | {
  read -r _
  : >"listening-$3"
  flock --shared gate true
  "$2" 127.0.0.1 "note $3"
  grep -Fx "the board now says: note $3"
}
"""


class Isolated(InstallationTest):
    def start(self, *command):
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        return self.enterContext(started(["env", "-i", *variables, *map(str, command)]))

    def serve(self, *options):
        server = self.start(SOFTHCA, "run", *options, "--", SERVER, "127.0.0.1")
        wait_until(lambda: "listening" in server.output(), "the server to listen", server)
        return server

    def test_sixteen_tests_on_one_port(self):
        script = self.write("user/test.sh", HELD_AT_THE_GATE)
        self.write(
            "user/CMakeLists.txt",
            f"""cmake_minimum_required(VERSION 3.18)
            project(user NONE)
            enable_testing()
            find_package(softhca REQUIRED)
            foreach(n RANGE 1 {TESTS})
              softhca_add_test(NAME t${{n}} COMMAND sh [[{script}]] [[{SERVER}]] [[{CLIENT}]] ${{n}})
            endforeach()""",
        )
        self.call(CMAKE, "-S", "user", "-B", "build", f"-DCMAKE_PREFIX_PATH={BUILD}")
        build = self.directory / "build"
        with open(build / "gate", "w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            ctest = self.start(CTEST, "--test-dir", build, f"-j{TESTS}", "--output-on-failure")
            wait_until(
                lambda: len(list(build.glob("listening-*"))) == TESTS or "***" in ctest.output(), "the servers", ctest
            )
        finish(ctest)
        self.assertIn(f"0 tests failed out of {TESTS}", ctest.output())
        # librdmacm never closes its devices, so the last fabrics to end are left for the next run to clear.
        self.call(SOFTHCA, "run", "ibv_devinfo")
        self.assertEqual(list(self.runtime.iterdir()), [])

    def test_the_port_is_busy_on_a_shared_fabric_only(self):
        server = self.serve()
        self.assertIn("Address already in use", self.call(SOFTHCA, "run", SERVER, "127.0.0.1", status=1))
        self.serve("--isolated")
        refusal = self.call(SOFTHCA, "run", "--isolated", CLIENT, "127.0.0.1", "astray", status=1)
        self.assertIn("Connection refused", refusal)
        self.call(SOFTHCA, "run", CLIENT, "127.0.0.1", "at home")
        finish(server)
        self.assertIn("now says: at home", server.output())

    def test_an_inner_run_stays_on_the_fabric_unless_it_is_isolated_too(self):
        script = '"$0" status --json; echo ,; "$0" run "$0" status --json; echo ,; "$0" run --isolated "$0" status --json'
        output = self.call(SOFTHCA, "run", "--isolated", "sh", "-c", script, SOFTHCA, SOFTHCA_FABRIC="inherited")
        outer, inner, apart = (status["fabric"] for status in json.loads(f"[{output}]"))
        self.assertEqual(inner, outer)
        self.assertEqual(len({"inherited", outer, apart}), 3)

    def test_it_cannot_be_given_a_name(self):
        self.assertIn("--fabric", self.call(SOFTHCA, "run", "--isolated", "--fabric", "x", "true", status=2))
