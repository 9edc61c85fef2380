"""find_package(softhca) and softhca_add_test, from a user's project."""

import json

from installation import BUILD, CMAKE, CTEST, InstallationTest

PREAMBLE = """cmake_minimum_required(VERSION 3.18)
project(user NONE)
enable_testing()
"""


class CMakePackage(InstallationTest):
    def configure(self, lines, prefix=BUILD, version="", status=0):
        self.write("user/CMakeLists.txt", f"{PREAMBLE}find_package(softhca {version} REQUIRED)\n{lines}")
        options = ["--fresh", "-Werror=dev", f"-DCMAKE_PREFIX_PATH={prefix}"]
        return self.call(CMAKE, "-S", "user", "-B", "build", *options, status=status)

    def command(self, lines, **options):
        self.configure(lines, **options)
        [test] = json.loads(self.call(CTEST, "--test-dir", "build", "--show-only=json-v1"))["tests"]
        return test["command"]

    def test_an_installation_that_was_moved(self):
        prefix = self.install("moved here")
        command = self.command("softhca_add_test(NAME t COMMAND ibv_devices)", prefix=prefix, version="0.1")
        self.assertEqual(command, [str(prefix / "bin/softhca"), "run", "--isolated", "--", "ibv_devices"])
        self.assertIn("softhca0", self.call(CTEST, "--test-dir", "build", "-V"))

    def test_arguments_arrive_as_they_were_written(self):
        command = self.command(r"""softhca_add_test(NAME t COMMAND echo "" "a;b" "c d" [[${e} "f" \g]] [ --node)""")
        self.assertEqual(command[3:], ["--", "echo", "", "a;b", "c d", r'${e} "f" \g', "[", "--node"])

    def test_a_target_stands_for_its_file_even_if_it_is_defined_later(self):
        command = self.command("""softhca_add_test(NAME t COMMAND later)
            add_executable(later IMPORTED)
            set_target_properties(later PROPERTIES IMPORTED_LOCATION /bin/true)""")
        self.assertEqual(command[-1], "/bin/true")

    def test_adapters_options_and_properties_take_effect(self):
        self.write("user/card.toml", self.call(BUILD / "bin/softhca", "adapters", "show", "mthca"))
        self.configure("""softhca_add_test(NAME t ADAPTER card.toml mlx4 OPTIONS --count 2 WORKING_DIRECTORY /usr
              COMMAND sh -c "ibv_devices; echo in $PWD $GREETING")
            set_tests_properties(t PROPERTIES ENVIRONMENT GREETING=hello)""")
        output = self.call(CTEST, "--test-dir", "build", "-V")
        self.assertRegex(output, r"(?s)mthca0.*mlx4_0.*mlx4_1.*in /usr hello")

    def test_a_failing_command_fails_its_test(self):
        self.configure("softhca_add_test(NAME t COMMAND false)")
        self.assertIn("1 tests failed out of 1", self.call(CTEST, "--test-dir", "build", status=8))

    def test_mistakes_are_named(self):
        for arguments, message in (
            ("NAME t", "needs a NAME and a COMMAND"),
            ("COMMAND true", "needs a NAME and a COMMAND"),
            ("t true", 'unexpected argument "t"'),
            ("NAME t TIMEOUT 5 COMMAND true", 'unexpected argument "TIMEOUT"'),
            ("NAME t ADAPTER COMMAND true", "ADAPTER needs a profile"),
        ):
            self.assertIn(message, self.configure(f"softhca_add_test({arguments})", status=1))
        self.assertIn('version "999"', self.configure("", version="999", status=1))
