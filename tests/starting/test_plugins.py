"""Plug-ins that are loaded with RTLD_DEEPBIND."""

from commands import BUILD, CommandTest

HOSTS = BUILD / "tests/starting"
SERVED = """constructor softhca0
verbs work
dlsym softhca0
manager works
sysfs 0
own plug-in 42
madvise libsofthca-hooks.so
"""


class DeepBinding(CommandTest):
    def expect_served(self, *arguments, host="plugin_host"):
        result = self.softhca("run", HOSTS / host, *arguments)
        self.assertEqual((result.stdout, result.stderr), (SERVED, ""), arguments)

    def test_a_plugin_finds_the_adapter_however_it_is_bound(self):
        for binding in "lazy", "now":
            for plugin in "libplugin_lazy.so", "libplugin_no_plt.so", "libplugin_indirect.so":
                self.expect_served(binding, HOSTS / "plugins" / plugin)

    def test_the_callers_runpath_and_origin_are_searched(self):
        self.expect_served("lazy", "libplugin_lazy.so")
        self.expect_served("lazy", "$ORIGIN/plugins/libplugin_lazy.so")

    def test_the_stock_libraries_may_be_loaded_already(self):
        self.expect_served("lazy", "libibverbs.so.1", "librdmacm.so.1", "libplugin_lazy.so")
        self.expect_served("now", "libplugin_no_plt.so", "libplugin_lazy.so", "libplugin_lazy.so")

    def test_the_program_may_be_built_for_gprof(self):
        self.expect_served("now", "libplugin_lazy.so", host="plugin_host_profiled")

    def test_a_failure_is_the_loaders_own(self):
        result = self.softhca("run", HOSTS / "plugin_host", "now", "libabsent.so", status=1)
        self.assertIn("libabsent.so: cannot open shared object file", result.stdout)
