"""Prints the licence files of the Rust crates that a wheel links in, since most ask to go with each binary."""

from __future__ import annotations

import json
import subprocess
from collections import defaultdict
from pathlib import Path

STARTS = ("licen", "copying", "notice", "unlicense")


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], text=True)


def main() -> None:
    tree = cargo("tree", "--workspace", "--edges=normal,no-proc-macro", "--prefix=none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    crates_by_text = defaultdict(list)
    for crate in json.loads(cargo("metadata", "--format-version=1"))["packages"]:
        if crate["source"] and (crate["name"], f"v{crate['version']}") in linked:
            # At any depth, for the C libraries that some crates bring.
            files = sorted(Path(crate["manifest_path"]).parent.rglob("*"))
            texts = [
                file.read_text("utf-8") for file in files if file.is_file() and file.name.lower().startswith(STARTS)
            ]
            for text in dict.fromkeys(texts or ["The crate has no licence file.\n"]):
                crates_by_text[text].append(f"{crate['name']} {crate['version']} ({crate['license']})")
    for text, crates in crates_by_text.items():
        print("=" * 80, *crates, "=" * 80, text, sep="\n")


if __name__ == "__main__":
    main()
