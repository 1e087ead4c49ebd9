"""How long the next batch of `dkt classify review` takes to appear, and the server's memory.

    python -m benchmarks.review [--rows 100000] [--classes 300] [--labels 100 3000 30000]

The command serves a store of made-up features, 768 wide, whose photos are links to one JPEG of 12
megapixels. A browser gives a batch's last label, and the clock runs until all the next batch's
photos are on the page. Before that label the server is left to fall idle, as it does while a
person looks at a batch.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from tests.browser import Browser
from tests.photos import scene
from tests.review.piles import write_store

ROUNDS = 4

# Accepts every guess, and waits for the next batch.
NEXT_BATCH = """
const done = arguments[0], first = document.querySelector(".card"), start = performance.now();
document.querySelector("#rest").click();
(function check() {
    const isThere = !first.isConnected && [...document.images].every(image => image.complete);
    if (isThere) done([(performance.now() - start) / 1000, grid.children.length]);
    else setTimeout(check, 5);
})();
"""


def make_pool(home: Path, rows: int, classes: int) -> np.ndarray:
    """Write the photos and their store, and return their classes."""
    random = np.random.default_rng(0)
    truth = random.integers(classes, size=rows)
    features = random.standard_normal((classes, 768), "f4")[truth]
    features += 3 * random.standard_normal(features.shape, "f4")
    scene(0, (4000, 3000)).save(home / "photo.jpg", quality=90)
    (home / "pool").mkdir()
    for row in range(rows):
        (home / "pool" / f"{row}.jpg").symlink_to("../photo.jpg")
    write_store(home / "pool.zarr", home / "pool", [f"{n}.jpg" for n in range(rows)], features / 90)
    return truth


def wait_until_idle(server: psutil.Process) -> float:
    """Return the server's processor seconds, once they have stopped rising."""
    before = -1.0
    while (now := sum(server.cpu_times()[:2])) > before + 0.005:
        before = now
        time.sleep(1.5)
    return now


def measure(browser: Browser, home: Path, truth: np.ndarray, labels: int) -> None:
    """Print the times of a few batches, and the most memory that the command has held."""
    out = home / f"labels-{labels}.csv"
    rows = (f"pool/{row}.jpg,class {label}\n" for row, label in enumerate(truth[:labels]))
    out.write_text("path,label\n" + "".join(rows))
    words = "classify", "review", home / "pool.zarr", "--out", out, "--workers", "1"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with psutil.Popen([sys.executable, "-m", "dkt", *words], **pipes) as server:
        try:
            address = server.stdout.readline().split()[-1]
            start, clock, until, all_told = sum(server.cpu_times()[:2]), [], [], []
            browser.get(address)
            before = wait_until_idle(server)
            for _ in range(ROUNDS):
                seconds, cards = browser.execute_async_script(NEXT_BATCH)
                assert cards >= 20
                clock.append(seconds)
                until.append(sum(server.cpu_times()[:2]) - before)
                all_told.append(-before + (before := wait_until_idle(server)))
            status = Path(f"/proc/{server.pid}/status").read_text()
            peak = int(status.partition("VmHWM:")[2].split()[0]) / 1e6
            browser.get("about:blank")
        finally:
            server.terminate()
    print(
        f"{labels:7,} labels: next batch in {np.median(clock):.2f} s (at most {max(clock):.2f}). "
        f"Server's processor: {max(until):.2f} s at most until then, {np.median(all_told):.1f} s a "
        f"batch in all, {start:.0f} s to start. Peak memory: {peak:.2f} GB.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--classes", type=int, default=300)
    parser.add_argument("--labels", type=int, nargs="+", default=[100, 3000, 30_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Browser() as browser:
        truth = make_pool(Path(folder), options.rows, options.classes)
        browser.view()
        browser.set_script_timeout(120)
        for labels in options.labels:
            measure(browser, Path(folder), truth, labels)


if __name__ == "__main__":
    main()
