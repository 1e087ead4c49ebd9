"""Fetching a network and converting it, once, where the command was typed.

The result is kept in the user's cache, under the version of its files and of this package.
Opening it again takes neither torch nor the hub, and reads no large file.
"""

import io
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from dkt.core.errors import InputError
from dkt.core.keys import fingerprint
from dkt.io.output import atomic_write, cache_folder
from dkt.io.paths import stamp
from dkt.networks.originals import PromptedOriginal, loading, open_original
from dkt.networks.run import Network, Queries, checksum_of
from dkt.networks.specs import Spec

logger = logging.getLogger(__name__)


def open_network(spec: Spec) -> Network:
    """Return a network from the cache, or else fetch and convert it."""
    if network := _cached(_folder(spec) / "network.onnx"):
        return network
    from dkt.networks.tracing import convert

    file = _folder(spec, newest=True) / "network.onnx"
    logger.info("Converting %s to ONNX, once.", spec)
    with loading(spec):
        network, graph = convert(open_original(spec))
    return _cache(file, network, graph)


def in_int8(network: Network) -> Network | None:
    """Return what `open_network` gave with its products in int8, if it is of a kind that gains."""
    if not isinstance(network.file, Path):
        return None
    if not (quick := _cached(file := network.file.with_name("int8.onnx"))):
        from dkt.networks.quantize import quantize

        graph = quantize(whole := network.read())
        memory = network.memory - 4 * (len(whole) - len(graph))
        quick = _cache(file, replace(network, memory=memory), graph)
    return quick if quick.file else None


def remembered(network: Network, key: object, make: Callable[[], np.ndarray]) -> np.ndarray:
    """Return ``make()``, which depends only on `key` and on what `open_network` gave."""
    if not isinstance(network.file, Path):
        return make()
    file = network.file.with_name("results") / f"{fingerprint(key)}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.load(file)
    result = make()
    with suppress(InputError):  # then it is made again
        _keep_array(file, result)
    return result


def embed_texts(spec: Spec, texts: Sequence[str]) -> np.ndarray:
    """Return an image-text model's embeddings of `texts`. Only new ones need torch."""
    folder = _folder(spec)
    files, rows = {text: folder / "texts" / f"{fingerprint(text)}.npy" for text in texts}, {}
    for text, file in files.items():
        with suppress(OSError, ValueError, EOFError):
            rows[text] = np.load(file)
    if new := [text for text in files if text not in rows]:
        if _folder(spec, newest=True) != folder:
            raise InputError(f"The hub has a newer version of {spec}. Start again, to use it.")
        with loading(spec):
            rows |= zip(new, open_original(spec).embed(new), strict=True)
        for text in new:
            _keep_array(files[text], rows[text])
    return np.array([rows[text] for text in texts])


def read_prompts(network: Network, texts: Sequence[str]) -> Queries:
    """Return what `Network.locate` takes for `texts`, unless they are too long for it."""
    if network.file:
        return embed_texts(network.spec, texts)
    original = open_original(network.spec)
    assert isinstance(original, PromptedOriginal)
    with loading(network.spec):
        original.check_lengths(texts)
    return tuple(texts)


def _folder(spec: Spec, *, newest: bool = False) -> Path:
    """Where the cache has what this code makes of the model's files.

    A folder's are taken as they are now; the hub's, as they last were, unless `newest` is asked.
    """
    root = cache_folder() / "networks"
    version: list[object] | bytes
    if (home := Path(spec.name)).is_dir():
        version = [(file.name, stamp(file)) for file in sorted(home.iterdir()) if file.is_file()]
    else:
        commit, version = root / f"{home.name[:40]}-{fingerprint(spec.name)}.commit", b""
        with suppress(OSError):
            version = commit.read_bytes()
        if newest or not version:
            with loading(spec):
                from huggingface_hub import hf_hub_download

                version = Path(hf_hub_download(spec.name, "config.json")).parent.name.encode()
            _keep(commit, version)
    code = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    return root / f"{home.name[:40]}-{fingerprint(code, spec, version)}"


def _cached(file: Path) -> Network | None:
    """Return the network that `_cache` kept, if it is whole. An untouched file is not read."""
    with suppress(OSError, ValueError, InputError):
        facts, written = json.loads(file.with_suffix(".json").read_bytes())
        network = Network.from_facts(facts, file if facts["checksum"] else None)
        if not network.file or [*stamp(file)] == written or network.read():
            return network
    return None


def _cache(file: Path, network: Network, graph: bytes) -> Network:
    """Keep a network with its `graph`, which is empty if there can be none, and return it."""
    network = replace(network, file=None, checksum="")
    if graph:
        _keep(file, graph)
        network = replace(network, file=file, checksum=checksum_of(graph))
    _keep(file.with_suffix(".json"), json.dumps([network.facts, stamp(file)]).encode())
    return network


def _keep_array(file: Path, array: np.ndarray) -> None:
    np.save(content := io.BytesIO(), array)
    _keep(file, content.getvalue())


def _keep(file: Path, content: bytes) -> None:
    try:
        with atomic_write(file) as draft:
            draft.write_bytes(content)
    except OSError as error:
        raise InputError(
            f"{file} cannot be written: {error.strerror}. Set DKT_CACHE to a folder that has room."
        ) from None
