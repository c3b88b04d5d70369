"""`make install`, from the build that the other tests use."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import tensortap
from conftest import ROOT
from machines import NATIVE
from models import config_file


def make(target, **variables):
    subprocess.run(["make", "-sC", ROOT, target, *(f"{name}={value}" for name, value in variables.items())], check=True)


@pytest.fixture
def built():
    folder = Path("built").resolve()
    folder.mkdir()
    # The wheel has no `compare`.
    for name, file in {
        "tensortap": NATIVE.binary,
        "compare": shutil.which("true"),
        "libtensortap.so": NATIVE.library,
    }.items():
        (folder / name).symlink_to(file)
    return folder


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def test_a_c_program_builds_through_pkg_config_and_the_binary_finds_the_library(built):
    prefix = Path("my tools").resolve()
    make("install", FROM=built, PREFIX=prefix)
    environment = {**os.environ, "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig"), "TENSORTAP_CONFIG": config_file()}

    def output(*command):
        return subprocess.check_output(command, env=environment, text=True)

    binary = prefix / "bin/tensortap"
    assert output(binary, "--version") == f"tensortap {output('pkg-config', '--modversion', 'tensortap')}"
    flags = shlex.split(output("pkg-config", "--cflags", "--libs", "tensortap"))
    output("cc", ROOT / "examples/record.c", *flags, f"-Wl,-rpath,{prefix}/lib", "-o", "record")
    output("./record")
    assert tensortap.load("dump").steps == [0, 1]

    maps = output(binary, "dump", "-o", "operators", "--level", "L2", "--", "cat", "/proc/self/maps")
    assert f"{prefix}/lib/libtensortap.so" in maps


def test_a_staged_install_names_its_final_place_and_uninstalls_whole(built):
    stage = Path("stage").resolve()
    make("install", FROM=built, PREFIX="/opt/tap", DESTDIR=stage)
    assert files_in(stage / "opt/tap") == [
        "bin/tensortap",
        "include/tensortap.h",
        "include/tensortap.hpp",
        "lib/libtensortap.so",
        "lib/pkgconfig/tensortap.pc",
        "libexec/tensortap/compare",
        "share/bash-completion/completions/tensortap",
        "share/doc/tensortap/LICENSE",
        "share/doc/tensortap/NOTICE",
        "share/fish/vendor_completions.d/tensortap.fish",
        "share/zsh/site-functions/_tensortap",
    ]
    assert (stage / "opt/tap/lib/pkgconfig/tensortap.pc").read_text().startswith("prefix=/opt/tap\n")
    make("uninstall", PREFIX="/opt/tap", DESTDIR=stage)
    assert files_in(stage) == []
