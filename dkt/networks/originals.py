"""A network as transformers runs it: what is converted, and what the result is checked against."""

import hashlib
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from dkt.core.errors import InputError
from dkt.networks.specs import Spec

MOST_OBLONG = 8  # scaling a sliver's shorter side up to an encoder's would fill the memory


@contextmanager
def loading(spec: Spec) -> Iterator[None]:
    """Explain a failure to fetch or load a model, and keep the hub's client from reporting."""
    try:
        import huggingface_hub.constants

        huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # if it was imported earlier
        yield
    except InputError:
        raise
    except Exception as error:  # the libraries raise many kinds, some of them their own
        cause = " ".join(str(error).split())[:300].rstrip(".")
        if isinstance(error, ImportError):
            raise InputError(
                f"{spec} needs torch and transformers ({cause}). Install dkt's hf extra: "
                "pip install '.[hf]' in dkt's folder."
            ) from None
        raise InputError(f"{spec} cannot be loaded: {cause}. Check its name and files.") from None


def open_original(spec: Spec) -> "Original":
    """Load a model, if it suits the task."""
    with loading(spec):
        import transformers as hf

        hf.logging.set_verbosity_error()
        hf.logging.disable_progress_bar()
        config = hf.AutoConfig.from_pretrained(spec.name, trust_remote_code=False)
        if spec.task == "embedding" and not hasattr(config, "text_config"):
            raise InputError(f"{spec} does not match images with text. Try siglip.")
        if spec.task != "boxes":
            return Original(spec, config, hf.AutoModel)
        if type(config) in hf.MODEL_FOR_OBJECT_DETECTION_MAPPING:
            return Original(spec, config, hf.AutoModelForObjectDetection)
        if type(config) in hf.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING:
            return PromptedOriginal(spec, config, hf.AutoModelForZeroShotObjectDetection)
        raise InputError(f"{spec} is no object detector. Try detr or owlvit.")


class Original:
    """A model in torch, called as a `Network` is. Code that comes with it is never run.

    Attributes
    ----------
    whole, model
        All of it, and the part that does the task.
    size
        The size that was asked for, rounded to whole patches.
    pads
        Whether it fills an image up to a square, at the right and the bottom.
    """

    def __init__(self, spec: Spec, config: Any, auto: Any) -> None:
        import torch
        import transformers as hf

        self.spec = spec
        self.processor = hf.AutoImageProcessor.from_pretrained(spec.name, trust_remote_code=False)
        with torch.random.fork_rng():
            torch.manual_seed(0)  # for heads that the file lacks, which the checksum covers
            whole, report = auto.from_pretrained(
                spec.name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
        self.whole = whole.eval().requires_grad_(False)
        self.model = getattr(whole, "vision_model", whole) if spec.task == "states" else whole
        self.lacking = [w for key, w in whole.named_parameters() if key in report["missing_keys"]]
        self.config = getattr(config, "vision_config", config)
        if config.model_type == "vit_mae":
            self.model.config.mask_ratio = 0.0
        patch = getattr(self.config, "patch_size", None)
        self.patch = patch if isinstance(patch, int) else 1
        self.size = spec.size and max(1, round(spec.size / self.patch)) * self.patch
        self.pads = config.model_type == "owlv2" and self.processor.do_pad

    def __call__(self, image: np.ndarray) -> list[np.ndarray]:
        return self.outputs(**self.inputs(image))

    @property
    def labels(self) -> tuple[str, ...]:
        """A detector's classes."""
        names = self.whole.config.id2label if self.spec.task == "boxes" else {}
        return tuple(names.get(number, str(number)) for number in range(max(names, default=-1) + 1))

    @property
    def output_names(self) -> list[str]:
        """The names of what `forward` returns."""
        return ["boxes", "scores", "labels"] if self.spec.task == "boxes" else ["features"]

    @cached_property
    def tokenizer(self) -> Any:
        """That of a model which reads text."""
        import transformers as hf

        return hf.AutoTokenizer.from_pretrained(self.spec.name, trust_remote_code=False)

    @cached_property
    def checksum(self) -> str:
        """A digest of the weights, as stores record it."""
        digest = hashlib.sha256()
        for weights in self.model.parameters():
            digest.update(weights.numpy().tobytes())
        return digest.hexdigest()[:32]

    @cached_property
    def colours(self) -> tuple[np.ndarray, np.ndarray]:
        """The (3, 3) matrix and the offset that take RGB bytes to the model's input."""
        plain = (Image.new("RGB", (32, 32), c) for c in ("black", "red", "lime", "blue"))
        planes = (self.processor([each], return_tensors="pt")["pixel_values"][0] for each in plain)
        black, *primaries = (np.median(each.numpy(), axis=(1, 2)) for each in planes)
        return (np.array(primaries) - black) / 255, black

    def inputs(self, image: np.ndarray) -> dict[str, Any]:
        """Return what the model is given for an image."""
        photo, sides = Image.fromarray(image), image.shape[1::-1]
        if self.size:
            pixels = np.asarray(photo.resize((self.size, self.size))) @ self.colours[0]
            pixels = (pixels + self.colours[1]).astype(np.float32)
            return {"pixel_values": pixels.transpose(2, 0, 1)[None]}
        if self.spec.task == "boxes":
            return dict(self.processor([photo], return_tensors="pt"))
        photo = photo.resize((*(min(side, MOST_OBLONG * min(sides)) for side in sides),))
        return {"pixel_values": self.processor([photo], return_tensors="pt")["pixel_values"]}

    def outputs(self, **inputs: Any) -> list[np.ndarray]:
        """Return what the model makes of `inputs`."""
        import torch

        with torch.inference_mode():
            tensors = {name: torch.as_tensor(values) for name, values in inputs.items()}
            return [each.numpy() for each in self.forward(**tensors)]

    def forward(self, pixel_values: Any, **more: Any) -> tuple[Any, ...]:
        """What is converted: from the tensor of one image to the outputs of the task."""
        import torch

        call = (
            self.model.get_image_features if self.spec.task == "embedding" else self.model.forward
        )
        if self.size and "interpolate_pos_encoding" in inspect.signature(call).parameters:
            more["interpolate_pos_encoding"] = self.size != getattr(self.config, "image_size", 0)
        if self.config.model_type == "vit_mae":  # it takes its patches in the order of this noise
            patches = int(pixel_values[0, 0].numel()) // self.patch**2
            more["noise"] = torch.arange(patches)[None].float()
        result = call(pixel_values=pixel_values, **more)
        if self.spec.task == "boxes":
            (found,) = self.processor.post_process_object_detection(result, threshold=-1.0)
            return found["boxes"], found["scores"], found["labels"]
        if self.spec.task == "embedding":
            return (_unit(getattr(result, "pooler_output", result)[0]),)
        # A convolutional network's mean over places; a transformer's first token beside its mean.
        states = result.last_hidden_state[0]
        parts = [states.mean((1, 2))] if states.ndim == 3 else [states[0], states.mean(0)]
        return (torch.cat([_unit(part) for part in parts]) / len(parts) ** 0.5,)

    def check_complete(self, image: np.ndarray) -> list[np.ndarray]:
        """Return its outputs, unless they rest on weights that its files lack."""
        drawn = [weights.data for weights in self.lacking]
        for weights in self.lacking:
            weights.data = weights.data * np.nan
        outputs = self(image)
        for weights, values in zip(self.lacking, drawn, strict=True):
            weights.data = values
        if not all(each.size and np.isfinite(each).all() for each in outputs):
            raise InputError(
                f"{self.spec}: weights that it needs are missing or not finite. Choose another."
            )
        return outputs

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Return an image-text model's float32 (len(texts), width) embeddings, of unit length."""
        import torch

        # SigLIP reads its last token, so it needs the padding that it was trained with.
        length, rows = self.whole.config.text_config.max_position_embeddings, []
        for text in texts:
            tokens = self.tokenizer(
                text, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
            )
            result = self.whole.base_model.get_text_features(**tokens)
            rows.append(_unit(getattr(result, "pooler_output", result)[0]))
        return torch.stack(rows).numpy()


class PromptedOriginal(Original):
    """A detector that scores each of its boxes against texts.

    OWL-ViT and OWLv2 encode the image and the texts apart, so the image's part can be converted.
    The others, Grounding DINO and OmDet-Turbo, read both together.
    """

    def __call__(self, image: np.ndarray, texts: Sequence[str] = ("thing",)) -> list[np.ndarray]:
        """Return its boxes, and their (boxes, texts) logits."""
        import torch
        import transformers as hf

        with torch.inference_mode():
            if self._is_grounding:
                tokens, spans = self._caption(texts)
                result = self.whole(**tokens, **self.inputs(image))
                boxes = result.pred_boxes[0]
                logits = torch.stack([result.logits[0, :, span].amax(1) for span in spans], 1)
            elif self.config.model_type == "omdet-turbo":
                prepare = hf.OmDetTurboProcessor(self.processor, self.tokenizer)
                inputs = prepare([Image.fromarray(image)], [list(texts)], return_tensors="pt")
                result = self.whole(**inputs)
                boxes, logits = result.decoder_coord_logits[0], result.decoder_class_logits[0]
            else:
                tokens = self.tokenizer(list(texts), padding=True, return_tensors="pt")
                result = self.whole(**tokens, **self.inputs(image))
                boxes, logits = result.pred_boxes[0], result.logits[0]
        sides = np.array(image.shape[1::-1] * 2)
        return [_corners(boxes).numpy() * (sides.max() / sides if self.pads else 1), logits.numpy()]

    @property
    def labels(self) -> tuple[str, ...]:
        return ()

    @property
    def output_names(self) -> list[str]:
        if not hasattr(self.whole, "image_embedder"):
            raise ValueError("it reads the image and the prompts together")
        return ["boxes", "embeddings", "offsets"]

    def forward(self, pixel_values: Any, **more: Any) -> tuple[Any, ...]:
        """A box's logit for a text is its embedding times the text's, plus its offset."""
        import torch

        grid, head = self.whole.image_embedder(pixel_values)[0], self.whole.class_head
        boxes = self.whole.box_predictor(patches := grid.flatten(1, 2), grid)[0]
        scales = torch.nn.functional.elu(head.logit_scale(patches[0])) + 1
        embeddings = torch.nn.functional.normalize(head.dense0(patches[0]), dim=1)
        return _corners(boxes), scales * embeddings, scales * head.logit_shift(patches[0])

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        self.check_lengths(texts)
        return super().embed(texts)

    def check_lengths(self, texts: Sequence[str]) -> None:
        """Refuse prompts that it would cut off."""
        config = self.whole.config
        if self._is_grounding:
            most = config.max_text_len
            lengths = {"The prompts have": self._caption(texts)[0]["input_ids"].numel()}
        else:
            most = config.text_config.max_position_embeddings
            lengths = {f"The prompt {t!r} has": len(self.tokenizer(t)["input_ids"]) for t in texts}
        for subject, length in lengths.items():
            if length > most:
                raise InputError(
                    f"{subject} {length} tokens, and {self.spec} reads {most} at most. "
                    "Use fewer words, with --prompt CLASS=TEXT."
                )

    @property
    def _is_grounding(self) -> bool:
        return hasattr(self.config, "max_text_len")

    def _caption(self, texts: Sequence[str]) -> tuple[Any, list[slice]]:
        """Return the tokens of ``one text. another.``, and where each text lies among them."""
        phrases = [text.lower().replace(".", " ").replace("?", " ") for text in texts]
        lengths = [len(self.tokenizer.tokenize(phrase)) for phrase in phrases]
        ends = np.cumsum(np.add(lengths, 1)).tolist()
        spans = [slice(end - length, end) for end, length in zip(ends, lengths, strict=True)]
        return self.tokenizer(". ".join(phrases) + ".", return_tensors="pt"), spans


def _corners(boxes: Any) -> Any:
    """From centres and sizes."""
    import torch

    return torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)


def _unit(vector: Any) -> Any:
    return vector / (vector.square().sum().sqrt() + 1e-12)
