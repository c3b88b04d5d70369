"""Ranks as forked processes, so that torch is imported once."""

import multiprocessing


def run_forked(target, arguments):
    """Calls `target` with each tuple of arguments, all at once. Returns whether any call failed."""
    processes = [multiprocessing.get_context("fork").Process(target=target, args=own) for own in arguments]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return any(process.exitcode for process in processes)
