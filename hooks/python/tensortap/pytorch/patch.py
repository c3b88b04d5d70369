from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replaces an attribute for a while. If someone has wrapped the replacement meanwhile, theirs stays."""
    original = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is replacement:
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
