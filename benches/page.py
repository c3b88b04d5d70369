"""The size of report.html, and how soon Chromium has painted its plot and tree."""

from __future__ import annotations

import os
import shutil
import statistics
from pathlib import Path

import tensortap
import torch
from measuring import duration, row, table
from playwright.sync_api import sync_playwright
from scale import drawn, record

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


def measure(scratch: Path) -> None:
    table("The page", "Rows", "Size", "Usable after")
    for operators in (10_000, 100_000):
        target, golden = (
            record(scratch / f"{dtype}-{operators}", drawn(operators), dtype)
            for dtype in (torch.float32, torch.float64)
        )
        answer = tensortap.compare(target, golden, scratch / str(operators))
        page = Path(str(answer.page))
        usable = statistics.median(seconds_until_usable(page))
        row(f"{answer.coverage['paired']:,}", f"{page.stat().st_size / 1e6:.1f} MB", duration(usable))
