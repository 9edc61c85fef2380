"""How scripts/demo gets what it needs, and how it fails. The other modules run it through."""

import os

from installation import InstallationTest


class Demo(InstallationTest):
    def path_without(self, program):
        """A search path with everything but the program."""
        links = self.directory / "path"
        links.mkdir()
        for name in set(os.listdir("/usr/bin")) - {program}:
            (links / name).symlink_to(f"/usr/bin/{name}")
        return links

    def test_in_a_checkout_it_installs_what_it_lacks_before_it_builds(self):
        checkout = self.checkout()
        path = self.path_without("cmake")
        # This cmake ends the demo, which has shown by then what it had to.
        cmake = self.write("cmake", '#!/bin/sh\necho "cmake $*" >&2\nexit 7\n', 0o755)
        self.write("softhca/scripts/install-deps", f'#!/bin/sh\n[ "$*" = demo ] && cp "{cmake}" "{path}"\n', 0o755)
        self.assertRegex(self.call(checkout / "scripts/demo", status=7, PATH=str(path)), "cmake .*-DBUILD_TESTING=OFF")

    def test_installed_it_names_the_package_that_it_lacks(self):
        output = self.call(self.install() / "bin/softhca-demo", status=1, PATH=str(self.path_without("ib_write_bw")))
        self.assertIn("install the package perftest", output)

    def test_a_server_that_fails_ends_it(self):
        broken = self.write("broken/ibv_rc_pingpong", "#!/bin/sh\nexit 1\n", 0o755)
        path = f"{broken.parent}:{self.environment['PATH']}"
        output = self.call(self.install() / "bin/softhca-demo", status=1, PATH=path)
        self.assertIn("the server ended before it listened", output)
