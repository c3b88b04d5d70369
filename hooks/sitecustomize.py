"""`tensortap dump` puts this first on the path of every Python that its command starts."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _run_the_shadowed_one() -> None:
    others = [entry for entry in sys.path if Path(entry).name != Path(__file__).parent.name]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec is not None and spec.loader is not None:
        shadowed = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(shadowed)


try:
    _run_the_shadowed_one()
finally:
    if importlib.util.find_spec("tensortap") is not None:
        importlib.import_module("tensortap._launch").attach()
    elif importlib.util.find_spec("torch") is not None:
        print(
            f"tensortap: error: nothing is recorded, as {sys.executable} does not have tensortap installed",
            file=sys.stderr,
        )
