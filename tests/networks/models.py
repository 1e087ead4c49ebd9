"""Small models with random weights, saved as those on the hub are."""

import json
import sys

import numpy as np

from tests.photos import scene

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VIT = LAYERS | {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}  # enough for int8
SIZES = {
    "ResNet": {"hidden_sizes": [16], "depths": [1]},
    "ConvNext": {"hidden_sizes": [16], "depths": [1], "num_stages": 1},
    "MobileViT": {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "initializer_range": 0.3},
    "Swin": {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [1], "window_size": 4},
    "CLIP": {"vision_config": VIT, "text_config": LAYERS | {"num_attention_heads": 2}},
}
SHAPES = [(160, 120), (75, 210), (32, 32), (500, 3), (1, 1), (3, 40)]
PHOTOS = [np.array(scene(seed, size)) for seed, size in enumerate(SHAPES)]


def save_encoder(folder, family="ViT", processor="ViT", change=None, seed=0, more=None, **settings):
    import torch
    import transformers as hf

    torch.manual_seed(seed)
    sizes = SIZES.get(family, VIT) | (more or {})
    model = hf.AutoModel.from_config(getattr(hf, f"{family}Config")(**sizes))
    if change:
        change(model)
    model.save_pretrained(folder)
    return save_settings(folder, processor, **{"size": {"height": 32, "width": 32}} | settings)


def save_settings(folder, processor, **settings):
    settings["image_processor_type"] = f"{processor}ImageProcessor"
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return f"hf:{folder}"


def forbid_torch(patch):
    for module in "torch", "transformers", "huggingface_hub", "huggingface_hub.constants":
        patch.setitem(sys.modules, module, None)
