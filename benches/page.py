"""The size of report.html for a comparison of 200,000 rows, and how soon Chromium shows it.

    python benches/page.py

The page counts as usable once its plot and tree are painted. It needs `playwright`, and `chromium` on PATH.
"""

from __future__ import annotations

import os
import shutil
import statistics
import tempfile
from pathlib import Path

import tensortap
import torch
from compare_scale import drawn, record
from playwright.sync_api import sync_playwright

OPERATORS = 100_000
RUNS = 5
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# Seconds since the browser was asked for the file.
PAINTED = """async () => {
    const frame = () => new Promise(requestAnimationFrame);
    while (!document.querySelector("canvas") || !document.querySelector("[aria-selected=true]")) await frame();
    await frame();
    return performance.now() / 1000;
}"""


def seconds_until_usable(path: Path) -> list[float]:
    with sync_playwright() as driver:
        chromium = shutil.which("chromium")
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET, chromium_sandbox=os.geteuid() != 0)
        times = []
        for _ in range(RUNS):
            page = browser.new_page(viewport={"width": 1366, "height": 768})
            page.goto(path.as_uri())
            times.append(float(page.evaluate(PAINTED)))
            page.close()
        return times


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        sides = [record(Path(scratch, str(dtype)), drawn(OPERATORS), dtype) for dtype in (torch.float32, torch.float64)]
        answer = tensortap.compare(sides[0], sides[1], Path(scratch, "output"))
        page = Path(str(answer.page))
        times = seconds_until_usable(page)
        print(f"{answer.coverage['paired']} rows, {page.stat().st_size / 1e6:.1f} MB")
        print(f"usable after {statistics.median(times):.2f} s (median of {RUNS}; the slowest took {max(times):.2f} s)")


if __name__ == "__main__":
    main()
