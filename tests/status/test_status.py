"""`softhca status`, on programs that are stopped."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

BIN = Path(os.environ["BUILD_DIR"]) / "bin"


def depths(requested, granted, used, peak):
    return {"requested": requested, "granted": granted, "used": used, "peak": peak}


class Status(unittest.TestCase):
    def setUp(self):
        self.environment = os.environ | {"SOFTHCA_RUNTIME_DIR": self.enterContext(tempfile.TemporaryDirectory())}

    def start(self, *arguments, **options):
        process = self.enterContext(subprocess.Popen([BIN / "softhca", *arguments], env=self.environment, **options))
        self.addCleanup(process.kill)
        return process

    def stopped(self, *options):
        process = self.start("run", *options, "--", BIN / "stop_midway")
        self.assertTrue(os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]))
        return process

    def text(self, *options):
        return subprocess.check_output([BIN / "softhca", "status", *options], env=self.environment, text=True, timeout=60)

    def facts(self, *options):
        return json.loads(self.text("--json", *options))

    def test_queues_of_a_stopped_process(self):
        pid = self.stopped("--adapter", "mlx4").pid
        (process,) = self.facts()["processes"]
        self.assertEqual((process["pid"], process["command"], process["stopped"]), (pid, "stop_midway", True))
        sender, receiver = process["qps"]
        self.assertEqual((sender["type"], sender["state"], sender["device"]), ("RC", "RTS", "mlx4_0"))
        self.assertEqual(sender["peer"], {"qp_num": receiver["qp_num"], "pid": pid})
        self.assertEqual(sender["send_queue"], depths(20, 31, 3, 5))
        self.assertEqual(receiver["recv_queue"], depths(20, 32, 7, 7))
        self.assertEqual((sender["doorbell"]["class"], sender["doorbell"]["plain_doorbells"]), ("shared", 5))
        cqs = {cq["handle"]: cq for cq in process["cqs"]}
        self.assertLessEqual(depths(40, 63, 3, 5).items(), cqs[sender["send_cq"]].items())
        self.assertLessEqual(depths(40, 63, 5, 5).items(), cqs[receiver["recv_cq"]].items())
        self.assertLessEqual(depths(10, 15, 0, 0).items(), process["srqs"][0].items())

    def test_tables_count_every_process_until_it_dies(self):
        def used():
            (adapter,) = self.facts()["adapters"]
            return adapter["tables"]["qp"]["used"], adapter["tables"]["mtt"]["used"]

        self.stopped("--adapter", "mlx4")
        alone = used()
        second = self.stopped("--adapter", "mlx4")
        self.assertEqual((alone[0], used()[0]), (2, 4))
        self.assertGreater(used()[1], alone[1])
        second.kill()
        second.wait()
        self.assertEqual(used(), alone)

    def test_text(self):
        pid = self.stopped("--adapter", "mlx5", "--set", "max_qp=4", "--node", "a", "--fabric", "f").pid
        text = self.text("--fabric", "f")
        self.assertIn("Adapter mlx5_0 (mlx5) on node a\n", text)
        self.assertRegex(text, r"qp +\[#{10}\.{10}\] +2 of 4\n")
        self.assertIn(f'Process {pid} "stop_midway" on mlx5_0, stopped\n', text)
        self.assertRegex(text, rf"RC +RTS +0x\w+ in {pid} +d0 \(dedicated\): 5 BlueFlame, 0 plain, 0 locked")
        self.assertRegex(text, r"SQ of 0x\w+ +20 +32 +3 +5 +to CQ \d")

    def test_a_fabric_without_members(self):
        self.assertEqual(self.text(), "Fabric default: 0 processes\n")
        process = self.stopped()
        self.assertEqual(self.facts("--fabric", "other"), {"fabric": "other", "adapters": [], "processes": [], "listeners": []})
        process.kill()
        process.wait()
        self.assertEqual(self.facts()["processes"], [])

    def test_watch_shows_what_changes(self):
        watch = self.start("status", "--watch", stdout=subprocess.PIPE, text=True)
        self.assertIn("Fabric default: 0 processes\n", watch.stdout)
        self.stopped()
        self.assertIn("Fabric default: 1 process\n", watch.stdout)
