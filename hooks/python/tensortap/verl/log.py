from __future__ import annotations

import logging

# Everything is at least a warning, since verl hides the levels below.
logger = logging.getLogger("tensortap.verl")


def banner(text: str) -> None:
    logger.warning("%s %s %s", ">" * 12, text, "<" * 12)


def alarm(problem: str) -> None:
    """For what would otherwise be found out after the run. It has to stand out among thousands of lines."""
    logger.error("%s tensortap: %s %s", "!" * 12, problem, "!" * 12)
