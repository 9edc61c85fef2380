"""A daemon outlives the parent that opened the device, and the observers follow it."""

import json

from commands import BUILD, CommandTest

PROGRAM = BUILD / "bin/daemonise"


class Daemons(CommandTest):
    def test_one_moves_data_after_its_parent_has_gone(self):
        result = self.softhca("run", PROGRAM, "daemon")
        self.assertEqual((result.stdout, result.stderr), ("arrived\n", ""))
        self.assertEqual(list((self.directory / "runtime").iterdir()), [])

    def test_the_checker_sees_the_childs_mistake_and_no_other(self):
        self.assertEqual(self.softhca("run", "--check", PROGRAM, "fork").stdout, "arrived\n")
        self.assertIn("remote-access", self.softhca("run", "--check", PROGRAM, "overrun", status=66).stderr)

    def test_a_fault_fires_in_the_child(self):
        result = self.softhca("run", "--fault", "fail,call=ibv_reg_mr", PROGRAM, "fork", status=1)
        self.assertEqual(result.stdout, "ibv_reg_mr: Cannot allocate memory\n")

    def test_the_trace_has_the_childs_request(self):
        self.softhca("run", "--trace", "trace.json", PROGRAM, "fork")
        self.assertIn("WRITE", json.dumps(json.loads((self.directory / "trace.json").read_text())))
