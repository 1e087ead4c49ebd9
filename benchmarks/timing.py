"""Timing of dkt beside its peers: in one run, warm, in turns, on one thread."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from threadpoolctl import threadpool_limits


def data_folder() -> Path:
    """Return the folder of public data sets, as the tests find it."""
    return Path(os.environ.get("DKT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def race(jobs: Mapping[str, Callable[[], object]], *, repeats: int = 5) -> dict[str, list[float]]:
    """Return each job's CPU seconds in each of `repeats` turns, after a turn that warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    with threadpool_limits(1):
        for _ in range(repeats + 1):
            for name, job in jobs.items():
                start = time.process_time()
                job()
                seconds[name].append(time.process_time() - start)
    return {name: times[1:] for name, times in seconds.items()}


def print_ratios(title: str, seconds: Mapping[str, list[float]], *, base: str = "dkt") -> None:
    """Print each job's median time, and its ratio to `base` with the least and the greatest."""
    print(f"\n{title}")
    for name, times in seconds.items():
        ratios = [ours / theirs for ours, theirs in zip(times, seconds[base], strict=True)]
        ratio = (
            f"{statistics.median(ratios):6.2f} x {base} ({min(ratios):.2f} to {max(ratios):.2f})"
        )
        print(f"  {name:34} {statistics.median(times) * 1e3:10.1f} ms  {ratio}")
