"""Reading an encoder back from the feature store or model that carries it."""

from pathlib import Path

from dkt.classify.features.base import Encoder
from dkt.classify.features.codebook import Codebook
from dkt.classify.features.network import Network
from dkt.classify.features.scaling import Scaling
from dkt.errors import InputError
from dkt.store.groups import read_group

_ENCODERS: tuple[type[Encoder], ...] = (Codebook, Network, Scaling)


def load_encoder(path: str | Path) -> Encoder | None:
    """Return the encoder of a store or model, or None if its features were stored as they came."""
    if not Path(path, "encoder").is_dir():
        raise InputError(
            f"{path} has no codebook. Give a feature store or a model of dkt classify."
        )
    dataset = read_group(Path(path), "encoder")
    if "encoder" not in dataset.attrs:
        return None
    for kind in _ENCODERS:
        if kind.tag == dataset.attrs["encoder"]:
            return kind.from_dataset(dataset)
    raise InputError(f"{path} has an unknown encoder, {dataset.attrs['encoder']}. Upgrade dkt.")
