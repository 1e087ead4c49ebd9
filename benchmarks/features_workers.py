"""Features of 300-pixel photos on two workers against one, by the clock. Needs an idle machine."""

import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.features_set import cut_objects
from dkt import extract_features
from dkt.classify.encoders.base import find_encoder, load_encoder
from dkt.classify.encoders.sets import read_set
from dkt.io.images import read_image
from dkt.runtime.workers import local_cluster

PHOTOS = 1024


def warm_up(codebook: Path, photo: Path) -> None:
    import dkt.classify.encoders.writing  # noqa: F401

    load_encoder(codebook).encode([read_image(str(photo))])


def copy(photos: list[Path], folder: Path) -> Path:
    """Make a set of new files, whose rows no earlier store can lend."""
    (folder / "objects").mkdir(parents=True)
    for photo in photos:
        shutil.copy(photo, folder / "objects")
    return folder


def main() -> None:
    fitting, encoding, made = {}, {}, set()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cut_objects("train", folder / "all")
        photos = sorted(folder.glob("all/*/*"))[:PHOTOS]
        codebook = extract_features(copy(photos[::16], folder / "few"), folder / "few.zarr").path
        for workers in (1, 2):
            images = copy(photos, folder / f"photos {workers}")
            with local_cluster(workers) as client:
                client.run(warm_up, codebook, photos[0])
                start = time.perf_counter()
                fitted = find_encoder(None).fit(read_set(images), folder=folder / f"fit {workers}")
                middle = time.perf_counter()
                store = extract_features(images, folder / f"{workers}.zarr", codebook=codebook)
                fitting[workers], encoding[workers] = middle - start, time.perf_counter() - middle
            made.add((fitted.fingerprint, store.fingerprint))
    for title, seconds in ("Fitting a codebook", fitting), ("Photos to a store", encoding):
        one, two = seconds.values()
        print(f"{title}: {one:.1f} s on one worker, {two:.1f} s on two, {one / two:.2f} times")
    print(f"Same codebook and features: {len(made) == 1}")


if __name__ == "__main__":
    main()
