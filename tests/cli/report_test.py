"""spillway report finds stalls that were planted in real runs, and its page works in a browser."""

import html
import itertools
import json
import re
import shutil
import subprocess
import unittest
from pathlib import Path
from typing import Any

from command import BIN_DIR, CommandTest

BROWSER = shutil.which("chromium-headless-shell") or shutil.which("chromium")
# Runs after the page's own script, uses the page, and leaves what it saw in the title.
PROBE = """<script>
const painted = () => canvas.toDataURL();
const first = painted();
document.querySelector("#stalls button").click();
const row = LANES.findIndex(([activity]) => activity === "wait for disk");
const [worst] = summary.stalls;
const middle = xOf((worst.longest_at_seconds + worst.longest_seconds / 2) * 1e6);
const pixel = pen.getImageData(middle, AXIS + row * LANE + 10, 1, 1).data;
document.title = JSON.stringify({
  zoomed: painted() !== first, colour: [...pixel], images: document.images.length,
  pointed: describePoint(middle, AXIS + row * LANE + 10),
  first: document.querySelector("#stalls td").textContent, tiers: TIERS,
  advice: document.getElementById("advice").textContent,
});
</script>"""


class Report(CommandTest):
    def trace_of(self, stall: str) -> Path:
        trace = self.folder / "trace.json"
        environment = {**self.environment, "SPILLWAY_TRACE": str(trace)}
        subprocess.run([BIN_DIR / "planted_run", self.folder, stall], env=environment, check=True)
        return trace

    def advice_for(self, *spans: tuple[str, int, int]) -> str:
        """For a made-up second of those activities, each from and to a millisecond."""
        run = {"spillway_trace": 1, "dropped_events": 0, "state": "exact", "prefetch_depth": 1}
        events = [
            {
                "ph": "X",
                "cat": kind,
                "name": str(i),
                "ts": begin * 1000,
                "dur": (end - begin) * 1000,
            }
            for i, (kind, begin, end) in enumerate([("compute", 0, 1000), *spans])
        ]
        (self.folder / "made.json").write_text(
            json.dumps({"otherData": run, "traceEvents": events})
        )
        return str(self.json("report", "made.json")["advice"]["setting"])

    def test_each_cause_has_its_setting(self) -> None:
        update = ("wait for update", 0, 500)
        self.assertEqual(self.advice_for(("wait for disk", 0, 20)), "")
        self.assertEqual(self.advice_for(("wait for device", 0, 500)), "device_budget")
        self.assertEqual(self.advice_for(update, ("update", 0, 500)), "threads")
        self.assertEqual(self.advice_for(update, ("write", 0, 500)), "host_budget")
        self.assertEqual(self.advice_for(update, ("write", 0, 99)), "thresholds.prefetch_depth")
        room = [("wait for host", 0, 200), ("write", 0, 200)]
        self.assertEqual(self.advice_for(*room), "thresholds.host.low")

    def test_a_run_without_reading_ahead_is_told_so(self) -> None:
        found = self.json("report", self.trace_of("no_prefetch"))
        self.assertEqual(found["advice"]["setting"], "thresholds.prefetch_depth")
        self.assertEqual(found["steady_steps"], 4)

    def test_a_trace_has_no_overlap_on_a_row_as_perfetto_requires(self) -> None:
        events = json.loads(self.trace_of("unannounced").read_text())["traceEvents"]
        spans = sorted((e["tid"], e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X")
        for (row, _, end), (next_row, begin, _) in itertools.pairwise(spans):
            self.assertTrue(row != next_row or end <= begin)
        named = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
        self.assertEqual(named.keys(), {row for row, _, _ in spans})
        self.assertLessEqual(
            {"step", "compute", "update", "write", "read ahead"}, {*named.values()}
        )

    @unittest.skipUnless(BROWSER, "there is no Chromium")
    def test_the_page_shows_the_planted_tensor_and_its_name_stays_text(self) -> None:
        # With reading ahead, a fast drive or a busy CPU can leave too little waiting for advice.
        text = self.call("report", self.trace_of("no_prefetch"), "-o", "page.html").stdout
        self.assertNotIn("\x1b", text)
        page = self.folder / "page.html"
        self.assertNotRegex(page.read_text(), "https?:")
        page.write_text(page.read_text() + PROBE)
        options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
        options += [f"--user-data-dir={self.folder}/profile", "--window-size=1200,900"]
        browser = subprocess.run(
            [str(BROWSER), *options, "--dump-dom", page.as_uri()],
            capture_output=True,
            text=True,
            check=True,
        )
        seen: Any = json.loads(html.unescape(re.findall("<title>(.*?)</title>", browser.stdout)[0]))
        self.assertTrue(seen["first"].startswith("</script><img src=x onerror="), seen)
        self.assertIn(seen["first"], seen["pointed"])
        self.assertIn("Most likely to help: ", seen["advice"])
        self.assertEqual([seen["zoomed"], seen["images"]], [True, 0])
        self.assertEqual([seen["colour"], seen["tiers"]], [[213, 94, 0, 255], ["host", "disk"]])

    def test_other_files_are_named_for_what_they_are(self) -> None:
        trace = self.trace_of("none")
        self.assertIn("replace its trace", self.refusal("report", trace, "-o", trace))
        trace.write_bytes(trace.read_bytes()[:-9])
        self.assertIn("cut off", self.refusal("report", trace))
        trace.write_text('{"traceEvents": []}')
        self.assertIn("SPILLWAY_TRACE", self.refusal("report", trace))
        self.assertIn("No such file", self.refusal("report", "absent.json"))


if __name__ == "__main__":
    unittest.main()
