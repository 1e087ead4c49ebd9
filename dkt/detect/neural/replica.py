"""What a worker does with its copy of the network: steps of Adam, and answers on held-out tiles."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import cv2
import numpy as np
import torch
from distributed import get_worker
from torch import Tensor
from torchvision.ops import batched_nms

from dkt.detect.neural.crops import Share, crop
from dkt.detect.neural.graph import LOWEST_SCORE, MULTIPLE, SAME_OBJECT
from dkt.detect.neural.loss import loss_of
from dkt.detect.neural.network import Network
from dkt.detect.neural.tiles import Objects, Tile
from dkt.runtime.checkpoint import Arrays

_MOMENTUM, _MEMORY = 0.9, 0.99
_MOST_BOXES = 300  # on a held-out tile, or three for each of its objects


def start(backbone: str, classes: int, seed: int) -> tuple[Network, Arrays]:
    """Return an untrained network, and the vectors that Adam needs."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = Network(backbone, classes)
    weights = torch.nn.utils.parameters_to_vector(network.learnt).detach().numpy()
    zeros = np.zeros(sum(each.numel() for each in network.tuned), np.float32)
    return network, {"weights": weights, "momentum": zeros, "variance": zeros}


def learn(network: Network, state: Arrays, share: Share) -> Arrays:
    """Return the weights and Adam's moments after a share's steps, and the mean loss.

    `network` is the untrained one, whose weights set the sizes of the steps.
    """
    names = "weights", "momentum", "variance"
    weights, momentum, variance = (torch.tensor(state[name]) for name in names)
    sizes, network = network.step_sizes(), _with_weights(network, weights)
    tuned = network.tuned
    for norm in network.norms:
        norm.train()
    leg, rng, tiles, losses = share.leg, copy.deepcopy(share.rng), iter(share.tiles), []
    for step, rate in enumerate(leg.rates, share.steps + 1):
        mosaics = rng.random(leg.batch) < leg.mosaics
        pixels, objects = zip(*(crop(tiles, share.side, m, rng) for m in mosaics), strict=True)
        with _precision():
            boxes, logits, points = network(_planes(pixels))
        loss = loss_of(boxes, logits, points, objects)
        gradients = torch.autograd.grad(loss, tuned, materialize_grads=True)
        gradient = torch.cat([each.flatten() for each in gradients])
        momentum.lerp_(gradient, 1 - _MOMENTUM)
        variance.lerp_(gradient.square_(), 1 - _MEMORY)
        rate *= (1 - _MEMORY**step) ** 0.5 / (1 - _MOMENTUM**step)
        weights[: len(sizes)].addcdiv_(momentum * sizes, variance.sqrt().add_(1e-10), value=-rate)
        losses.append(loss.item())
    vectors = (each.numpy() for each in (weights, momentum, variance))
    return dict(zip(names, vectors, strict=True), loss=np.mean(losses))


@torch.no_grad()
def answer(
    network: Network, weights: np.ndarray, tiles: Sequence[Tile]
) -> list[tuple[Objects, np.ndarray]]:
    """Return what the network finds on each tile, in the tile's own pixels, and the scores."""
    network, found = _with_weights(network, torch.tensor(weights)), []
    for tile in tiles:
        pixels = tile.read()
        sides = np.array(pixels.shape[1::-1])
        size = MULTIPLE * np.maximum(np.round(sides * tile.zoom / MULTIPLE), 1).astype(int)
        pixels = cv2.resize(pixels, size.tolist())
        with _precision():
            (boxes,), (logits,), _ = network(_planes([pixels]))
        most = max(_MOST_BOXES, 3 * len(tile.objects.boxes))
        scores, best = logits.sigmoid().flatten().topk(min(logits.numel(), 10 * most))
        scores, best = scores[scores >= LOWEST_SCORE], best[scores >= LOWEST_SCORE]
        boxes, classes = boxes[best // logits.shape[1]], best % logits.shape[1]
        kept = batched_nms(boxes, scores, classes, SAME_OBJECT)[:most]
        corners = (boxes[kept].numpy() * np.tile(sides / size, 2)).clip(0, np.tile(sides, 2))
        objects = Objects(corners, classes[kept].numpy(), np.ones(len(kept), bool))
        found.append((objects, scores[kept].numpy()))
    return found


def to_onnx(network: Network, weights: np.ndarray) -> bytes:
    """Return the graph of the network with these weights."""
    return _with_weights(network, torch.tensor(weights)).to_onnx()


def _with_weights(network: Network, weights: Tensor) -> Network:
    """Return a copy, since a worker's threads share the original, and let it use all of them."""
    with suppress(ValueError):  # outside a worker, torch takes the machine's cores
        torch.set_num_threads(get_worker().state.nthreads)
    network = copy.deepcopy(network)
    network.use(weights)
    return network


def _planes(crops: Sequence[np.ndarray]) -> Tensor:
    """Return crops as a batch that is still laid out by pixels, as CPUs convolve fastest."""
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2).float()


def _precision() -> AbstractContextManager[Any]:
    """Compute in bfloat16 where the CPU has instructions for it. Elsewhere it is slower."""
    return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported())
