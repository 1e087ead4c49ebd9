"""The network in torch: a pretrained backbone, a feature pyramid, and one head for its levels."""

import copy
import io
import logging
import math
import warnings
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from dkt.networks.export import OPSET

STRIDES = (8, 16, 32)
_WIDTH = 64
_PRIOR = 0.01  # the score at which every class starts
_REACH = 3  # strides from a point to the sides of its box, for an output of 1
_PROBE = 64  # pixels a side

# The size of a step, relative to the weights that it changes.
_BACKBONE_RATE, _HEAD_RATE = 0.004, 0.02
_BIAS_SIZE = 0.3


class Network(nn.Module):
    """Takes ``float[crops, 3, rows, columns]`` from 0 to 255, with sides in multiples of 32."""

    def __init__(self, backbone: str, classes: int) -> None:
        super().__init__()
        self.backbone = _fetch(backbone).eval().requires_grad_(False)
        strides = self.backbone.feature_info.reduction()
        self.levels = [strides.index(stride) for stride in STRIDES if stride in strides]
        channels = [self.backbone.feature_info.channels()[level] for level in self.levels]
        shapes = [each.shape[1:] for each in self._maps(torch.zeros(1, 3, _PROBE, _PROBE))]
        if shapes != [(n, _PROBE // s, _PROBE // s) for n, s in zip(channels, STRIDES)]:  # noqa: B905
            raise ValueError("its feature maps are not in planes")
        if len(shapes) < len(STRIDES):
            raise ValueError("it has no feature maps at strides 8, 16 and 32")
        self.backbone = _tunable(self.backbone)
        for name in "mean", "std":
            values = 255 * torch.tensor(self.backbone.pretrained_cfg[name])
            self.register_buffer(name, values.view(3, 1, 1))

        self.laterals = nn.ModuleList(_normed(n, 1) for n in channels)
        # Full 3 x 3 convolutions cost little on the coarse levels, and too much on the finest.
        depthwise = partial(nn.Conv2d, _WIDTH, _WIDTH, 3, padding=1, groups=_WIDTH, bias=False)
        self.towers = nn.ModuleList(
            [
                nn.Sequential(*(_Residual(depthwise(), _normed(_WIDTH, 1)) for _ in range(2))),
                nn.Sequential(*(_Residual(_normed(_WIDTH, 3)) for _ in range(3))),
                nn.Sequential(*(_Residual(_normed(_WIDTH, 3)) for _ in range(3))),
            ]
        )
        self.head = nn.Conv2d(_WIDTH, 4 + classes, 1)
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)
        nn.init.constant_(self.head.bias[4:], math.log(_PRIOR / (1 - _PRIOR)))
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return boxes ``[crops, points, 4]``, logits ``[crops, points, classes]`` and points."""
        maps, outputs, grids, above = self._maps((pixels - self.mean) / self.std), [], [], None
        for level in reversed(range(len(STRIDES))):
            features = self.laterals[level](maps[level])
            if above is not None:
                features = features + functional.interpolate(above, scale_factor=2.0)
            above = self.towers[level](features)
            outputs.append(self.head(above).flatten(2))
            grids.append(_grid(features.shape[2], features.shape[3], STRIDES[level]))
        output, grid = torch.cat(outputs, 2).float(), torch.cat(grids, 1)
        points, reach = grid[:2], functional.softplus(output[:, :4]) * (_REACH * grid[2:])
        boxes = torch.cat([points - reach[:, :2], points + reach[:, 2:]], 1)
        return boxes.transpose(1, 2), output[:, 4:].transpose(1, 2), points.T

    @property
    def tuned(self) -> list[Tensor]:
        """The weights that training changes."""
        return [weights for weights in self.parameters() if weights.requires_grad]

    @property
    def norms(self) -> list[nn.BatchNorm2d]:
        """The batch norms that training changes."""
        layers = (layer for layer in self.modules() if isinstance(layer, nn.BatchNorm2d))
        return [layer for layer in layers if layer.weight.requires_grad]

    @property
    def learnt(self) -> list[Tensor]:
        """The `tuned` weights, and then the statistics of the `norms`."""
        return [*self.tuned, *(x for n in self.norms for x in (n.running_mean, n.running_var))]

    @torch.no_grad()
    def step_sizes(self) -> Tensor:
        """Return how far a step of Adam may move each of the `tuned` weights, as one vector."""
        pretrained, sizes = set(map(id, self.backbone.parameters())), []
        for weights in self.tuned:
            size = torch.tensor(_BIAS_SIZE)
            if weights is self.head.weight:
                size = torch.tensor(_WIDTH**-0.5)
            elif weights.ndim > 1:
                size = weights.square().mean([*range(1, weights.ndim)], keepdim=True).sqrt()
            rate = _BACKBONE_RATE if id(weights) in pretrained else _HEAD_RATE
            sizes.append((rate * size).expand_as(weights).flatten())
        return torch.cat(sizes)

    def use(self, vector: Tensor) -> None:
        """Make all that is `learnt` views of `vector`."""
        nn.utils.vector_to_parameters(vector, self.learnt)

    def to_onnx(self) -> bytes:
        """Return the graph from ``pixels`` to ``corners`` and ``logits``, for one crop."""
        with warnings.catch_warnings(action="ignore"):  # that the tracing exporter is the older one
            torch.onnx.export(
                _Outputs(self).eval(),
                (torch.zeros(1, 3, 2 * _PROBE, 3 * _PROBE),),
                file := io.BytesIO(),
                input_names=["pixels"],
                output_names=["corners", "logits"],
                dynamic_axes={"pixels": {2: "rows", 3: "columns"}},
                opset_version=OPSET,
                dynamo=False,
            )
        return file.getvalue()

    def _maps(self, normalised: Tensor) -> list[Tensor]:
        maps = self.backbone(normalised)
        return [maps[level] for level in self.levels]


class _Outputs(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        boxes, logits, _ = self.network(pixels)
        return boxes[0], logits[0]


class _Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return functional.relu(features + super().forward(features))


class _InFloat32(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return super().forward(features.float()).to(features.dtype)


def _normed(channels: int, side: int) -> nn.Module:
    layer = nn.Conv2d(channels, _WIDTH, side, padding=side // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(_WIDTH))


def _grid(rows: int, columns: int, stride: int) -> Tensor:
    """Return the x, y and stride of a level's points, shaped ``[3, rows * columns]``."""
    ys, xs = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    return torch.stack([xs + 0.5, ys + 0.5, torch.ones_like(xs).float()]).flatten(1) * stride


def _fetch(name: str) -> Any:
    place = name.removeprefix("hf:")
    if (folder := Path(place).expanduser()).is_dir():
        place = f"local-dir:{folder}"
    elif "/" in place:
        place = f"hf-hub:{place}"
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # if it was imported before dkt
    logging.getLogger("timm").setLevel(logging.ERROR)  # it warns that the classifier is not used
    return timm.create_model(place, pretrained=True, features_only=True)


def _tunable(backbone: Any) -> Any:
    """Return a backbone whose layers learn from stride 8 on.

    The earlier ones hold little and take most of the time, so they stay as they are, with their
    batch norms folded in. oneDNN has no fast gradient for depthwise kernels above 3 x 3, so those
    stay too, nor for strided ones in bfloat16, so those compute in float32.
    """
    folded, calls = copy.deepcopy(backbone), []
    names = {layer: name for name, layer in folded.named_modules()}
    hooks = [
        layer.register_forward_hook(lambda layer, given, made: calls.append((layer, *given, made)))
        for layer in names
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d | nn.Linear)
    ]
    expected = folded(probe := torch.randn(1, 3, _PROBE, _PROBE))
    for hook in hooks:
        hook.remove()
    is_late = [isinstance(c, nn.Conv2d) and given.shape[-1] == _PROBE // 8 for c, given, _ in calls]
    early, late = calls[: is_late.index(True)], calls[is_late.index(True) :]
    for (layer, _, made), (norm, given, _) in pairwise(early):
        if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d) and given is made:
            folded.set_submodule(names[layer], nn.utils.fuse_conv_bn_eval(layer, norm))
            folded.set_submodule(names[norm], getattr(norm, "act", nn.Identity()))
    pairs = zip(folded(probe), expected, strict=True)
    if not all((ours - theirs).norm() <= 1e-3 * theirs.norm() for ours, theirs in pairs):
        folded = backbone  # a convolution feeds more than its batch norm
    for layer, _, _ in late:
        own, is_depthwise = folded.get_submodule(names[layer]), getattr(layer, "groups", 1) > 1
        own.requires_grad_(not (is_depthwise and layer.kernel_size[0] > 3))
        if is_depthwise and layer.stride[0] > 1:
            folded.set_submodule(names[layer], _InFloat32(own))
    return folded
