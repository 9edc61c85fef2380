"""The manual page, as man shows it."""

import re

from installation import BUILD, SOFTHCA, InstallationTest, squeezed


class Manual(InstallationTest):
    def setUp(self):
        super().setUp()
        page = BUILD / "share/man/man1/softhca.1"
        self.shown = self.call("man", "--warnings=w", "-l", page, MANWIDTH="200", LANG="C.UTF-8")

    def check_subcommand(self, *words):
        """Returns how many subcommands it has checked."""
        title = " ".join(["softhca", *words])
        section = re.search(rf"^   {title}\n((?:\n|    .*\n)*)", self.shown, re.MULTILINE)
        self.assertIsNotNone(section, title)
        usage = self.call(SOFTHCA, *words, "--help")
        for line in usage.splitlines():
            if "--help " in line or line.endswith(":"):
                continue
            # The page spaces and punctuates the flags' column anew, and keeps every other run of words.
            for phrase in re.split(r" {2,}|,(?=-)| REQUIRED| Excludes: ", line):
                self.assertIn(squeezed(phrase), squeezed(section[1]), title)
        below = re.findall(r"^  (\S+)", usage.partition("\nSubcommands:\n")[2].partition("\n\n")[0], re.MULTILINE)
        return len(below) + sum(self.check_subcommand(*words, word) for word in below)

    def test_it_has_the_help_of_every_subcommand(self):
        self.assertGreater(self.check_subcommand(), 10)

    def test_it_names_the_variables_that_the_binaries_know(self):
        binaries = SOFTHCA.read_bytes() + (BUILD / "lib/softhca/libsofthca.so").read_bytes()
        known = {name.decode() for name in re.findall(rb"\b(SOFTHCA_[A-Z_]+)\0", binaries)}
        self.assertEqual(set(re.findall(r"SOFTHCA_[A-Z_]+", self.shown)), known, "see man/softhca.1.in")

    def test_it_is_formatted_without_a_warning(self):
        self.assertRegex(self.shown, r"\ASOFTHCA\(1\)")
        self.assertNotRegex(self.shown, r"troff:|warning:|@[A-Z]+@")
        self.assertRegex(self.shown.splitlines()[-1], "^" + re.escape(self.call(SOFTHCA, "--version").strip()))
