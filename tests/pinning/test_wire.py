"""The same tests, with the peer on another host."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "wire"))

from wired import WireTest


class Pinning(WireTest):
    def test_regions_keep_their_pages(self):
        heaps = "Heap.*" if os.environ["SANITIZER_RUNTIME"] else "*Heap.*"
        self.suite("pinning", f"Mappings.*:Protection.*:Races.*:{heaps}")
