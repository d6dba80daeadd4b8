"""Fresh processes, for work that must not share a CUDA context or a warm cache."""

import multiprocessing
from concurrent.futures import Executor, ProcessPoolExecutor


def fresh_process() -> Executor:
    """It starts at the first job. An error arrives with its traceback, and a crash as an error."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
