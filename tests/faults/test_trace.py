"""--trace."""

import collections
import json

from commands import CASES, EXAMPLES, SOFTHCA, CommandTest
from pair import run_pair


class Trace(CommandTest):
    def events(self):
        return json.loads((self.directory / "trace.json").read_text())

    def test_each_request_of_two_processes_is_there_from_post_to_poll(self):
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        command = ["env", *variables, str(SOFTHCA), "run", "--trace", str(self.directory / "trace.json")]
        command += ["ibv_rc_pingpong", "-n", "20", "-r", "8", "-s", "100"]
        run_pair(command, command)
        events = self.events()
        tracks = {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}
        self.assertEqual(len({pid for pid, _ in tracks}), 2)

        spans = collections.defaultdict(list)
        for event in events:
            if event["ph"] in "be":
                spans[event["pid"], event["cat"], event["id2"]["local"]].append(event)
        polled = collections.Counter()
        for (pid, kind, _), ends in spans.items():
            self.assertEqual("".join(end["ph"] for end in ends), "be" * (len(ends) // 2))
            self.assertEqual(ends, sorted(ends, key=lambda end: end["ts"]))
            polled[pid, kind] += sum(end["args"].get("status") == "SUCCESS" for end in ends)
        self.assertEqual(list(polled.values()), [20] * 4)

        # The two processes can read the same time.
        slices = {(event["pid"], event["tid"], event["ts"], event["name"]) for event in events if event["ph"] == "X"}
        arrows = collections.defaultdict(dict)
        for event in events:
            if event["ph"] in "sf":
                arrows[event["id"]][event["ph"]] = event["pid"], event["tid"], event["ts"]
        self.assertEqual(len(arrows), 40)
        for arrow in arrows.values():
            self.assertIn((*arrow["s"], "post SEND"), slices)
            self.assertIn((*arrow["f"], "SEND arrives"), slices)
            self.assertEqual({arrow["s"][:2], arrow["f"][:2]}, tracks)
        depths = [event["args"]["used"] for event in events if event["ph"] == "C" and "receive" in event["name"]]
        self.assertEqual(max(depths), 8)

    def test_faults_and_findings_are_marks(self):
        options = "--trace", "trace.json", "--check", "--fault", "delay,time=1ms"
        self.softhca("run", *options, CASES, "write_past_the_end", "bug", status=66)
        marks = {event["name"]: event["args"]["text"] for event in self.events() if event["ph"] == "i"}
        self.assertEqual(set(marks), {"fault", "remote-access"})
        self.assertIn("4 bytes past its end", marks["remote-access"])

    def test_the_file_stays_under_its_limit_and_whole(self):
        result = self.softhca("run", "--trace", "trace.json", "--trace-limit", "40K", EXAMPLES / "reconnect")
        self.assertIn("the trace has reached 40 KiB", result.stderr)
        self.assertLessEqual((self.directory / "trace.json").stat().st_size, 40 << 10)
        self.assertGreater(len(self.events()), 50)

    def test_a_programs_name_stays_text(self):
        program = self.directory / 'a"\\\n\udcff'
        program.symlink_to(EXAMPLES / "reconnect")
        self.softhca("run", "--trace", "trace.json", program)
        self.assertEqual(self.events()[0]["args"]["name"], 'a"\\\n\ufffd on node default')
