from __future__ import annotations

import os
import sys
from typing import Any

from tensortap._command import AnyPath, run


class SingleComparator:
    @classmethod
    def compare(
        cls, dir1: AnyPath, dir2: AnyPath, output_path: AnyPath = "./msprobe_compare_output", num_processes: int = 8
    ) -> dict[str, Any]:
        """Compares the `data` folders of two runs, ours or msprobe's, and writes one `<tag>.xlsx` for each tag.

        Prints the first step, stage, key, sample and token that differ, and returns that as `first_difference`.
        `num_processes` changes nothing: every core is used.
        """
        answer = run(["key_data", "--json", f"--output={os.fspath(output_path)}", "--", dir1, dir2])
        # Scripts written for msprobe do not look at the result.
        lines = [answer["summary"], *answer["missing"], f"every row is in {os.fspath(output_path)}"]
        print("tensortap: " + "\n  ".join(lines), file=sys.stderr)
        return answer
