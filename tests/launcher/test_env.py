"""softhca env prints what softhca run sets."""

from launcher import SOFTHCA, LauncherTest

EVALUATE = 'eval "$("$0" env --fabric f --node n --adopt never)"; '


class Env(LauncherTest):
    def test_a_shell_gets_what_run_gives(self):
        for shell in "sh", "bash":
            ran = [SOFTHCA, "run", "--fabric", "f", "--node", "n", "--adopt", "never", shell, "-c", 'exec "$@"', "-"]
            self.assertEqual(self.variables(shell, "-c", EVALUATE + 'exec "$@"', SOFTHCA), self.variables(*ran))

    def test_the_shells_programs_have_the_device(self):
        self.assertIn("softhca0", self.call("sh", "-c", EVALUATE + "ibv_devices", SOFTHCA).stdout)

    def test_evaluating_twice_changes_nothing(self):
        once, twice = (self.variables("sh", "-c", EVALUATE * n + 'exec "$@"', SOFTHCA) for n in (1, 2))
        self.assertEqual(twice, once)

    def test_inherited_text_stays_text(self):
        text = "a'b \"c\" $(touch made) `touch made` \\ ;\n'"
        seen = self.variables("sh", "-c", EVALUATE + 'exec "$@"', SOFTHCA, ASAN_OPTIONS=text)
        self.assertEqual(seen["ASAN_OPTIONS"], text + ":verify_asan_link_order=0")
        self.assertFalse((self.directory / "made").exists())

    def test_a_mistake_prints_nothing_to_evaluate(self):
        self.assertEqual(self.softhca("env", "--node", "a b", status=2).stdout, "")

    def test_output_that_cannot_be_written_is_an_error(self):
        self.assertIn("No space left", self.call("sh", "-c", '"$0" env >/dev/full', SOFTHCA, status=2).stderr)
