"""Object detectors on the Hugging Face hub, or in a folder, as mentors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from dkt.core.boxes import areas, clip, overlaps
from dkt.core.errors import InputError
from dkt.core.text import tidy
from dkt.detect.mentors.base import ModelSource, Prediction, Prompts
from dkt.detect.model import Detections
from dkt.detect.options import Scan
from dkt.detect.thresholds import above_strays
from dkt.io.annotations.box_set import BoxSet
from dkt.io.pictures import Picture
from dkt.networks.run import Network, Queries
from dkt.networks.specs import Spec, words_of

_LOWEST_PROBABILITY = 0.02
_SAME_OBJECT, _SAME_OBJECT_OF_TWO_CLASSES = 0.5, 0.7  # intersection over union
THRESHOLDS = {  # by family, what `above_strays` takes; measured for detr and owlvit
    **dict.fromkeys(["detr", "yolos", "table-transformer"], (0.9, 0.99, 0.01)),
    **dict.fromkeys(["owlvit", "owlv2"], (0.15, 0.5, 0.001)),
    **dict.fromkeys(["grounding-dino", "mm-grounding-dino", "omdet-turbo"], (0.3, 0.6, 0.001)),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class NetworkMentor(ModelSource):
    """A pretrained detector, whose file lies in a stage's folder while workers need it."""

    network: Network

    @staticmethod
    def of(name: str, spec: Spec) -> "NetworkMentor":
        """Fetch and convert it here, so that a fault shows at once."""
        from dkt.networks.convert import open_network

        if spec.task != "boxes":
            raise InputError(f"{name} is no object detector. Try detr or owlvit.")
        network = open_network(spec)
        kind = NetworkMentor if network.labels else PromptedMentor
        return kind(name=name, address=str(spec), network=network, memory=network.memory)

    @property
    def labels(self) -> tuple[str, ...] | None:
        return tuple(name for name in self.network.labels if name != "N/A")  # COCO's unused ids

    def cache_key(self, scan: Scan) -> object:
        """The family follows from the weights, and the keys that stores hold do not have it."""
        return {name: fact for name, fact in self.network.facts.items() if name != "family"}

    @property
    def suits_pool(self) -> bool:
        return True

    def threshold(self, name: str, found: BoxSet) -> float:
        if not (bounds := THRESHOLDS.get(self.network.family)):
            return super().threshold(name, found)
        scores = found.boxes["score"][found.boxes["label"] == name].to_numpy()
        return above_strays(scores, len(found.pictures), *bounds)

    @classmethod
    def find(cls, models: Sequence[Self], frame: np.ndarray, scan: Scan) -> list[Detections]:
        return [model.detect(frame) for model in models]

    def detect(self, frame: np.ndarray) -> Detections:
        """Return its boxes in a frame, but for the least likely."""
        height, width = frame.shape[:2]
        shares, scores, numbers = self.network(frame)
        boxes = clip(shares * [width, height, width, height], width, height)
        kept = (scores > _LOWEST_PROBABILITY) & (areas(boxes) > 0)
        return Detections(
            boxes[kept], scores[kept].astype(float), np.take(self.network.labels, numbers[kept])
        )

    @classmethod
    def predict(cls, job: Prediction) -> list[BoxSet]:
        (mentor,) = job.sources
        with mentor.network.placed(job.folder) as network:
            return super().predict(replace(job, sources=[replace(mentor, network=network)]))

    def milliseconds(self, pictures: Sequence[Picture], scan: Scan, folder: Path) -> float:
        with self.network.placed(folder) as network:
            return ModelSource.milliseconds(replace(self, network=network), pictures, scan, folder)


@dataclass(frozen=True, eq=False, kw_only=True)
class PromptedMentor(NetworkMentor):
    """A detector of whatever texts describe. It knows any class until it has its `prompts`."""

    queries: Queries = ()

    def prompted(self, prompts: Prompts) -> Self:
        """Return it as the detector of these classes. One without a text is sought by its name."""
        from dkt.networks.convert import read_prompts

        if not prompts:
            raise InputError(
                f"{self.name} finds what you name. Give a class, as in --class fox, or describe "
                'one, as in --prompt "fox=red fox".'
            )
        phrase = in_a_photo if self.network.family.startswith("owl") else str.lower
        chosen: dict[str, tuple[str, ...]] = {}
        owners: dict[str, str] = {}
        for name, given in sorted(prompts.items()):
            chosen[name] = tuple(sorted({tidy(text) for text in given or [words_of(name)]}))
            for text in chosen[name]:
                if not words_of(text):
                    raise InputError(
                        f"The prompt of {name} has no word. Give --prompt {name}=TEXT."
                    )
                if (owner := owners.setdefault(phrase(text), name)) != name:
                    raise InputError(
                        f"{owner} and {name} both have the prompt {phrase(text)!r}, so {self.name} "
                        "cannot tell them apart. Give each its own, with --prompt CLASS=TEXT."
                    )
        queries = read_prompts(self.network, [phrase(t) for own in chosen.values() for t in own])
        return replace(self, prompts=chosen, queries=queries, renames={})

    @property
    def labels(self) -> tuple[str, ...] | None:
        return tuple(self.prompts) or None

    def cache_key(self, scan: Scan) -> object:
        return self.network.facts, self.prompts

    def detect(self, frame: np.ndarray) -> Detections:
        """Return one box for each object, with the class and score of its best prompt."""
        height, width = frame.shape[:2]
        shares, by_prompt = self.network.locate(frame, self.queries)
        boxes = clip(shares * [width, height, width, height], width, height)
        owners = np.array([name for name, texts in self.prompts.items() for _ in texts])
        scores, labels = by_prompt.max(axis=1).astype(float), owners[by_prompt.argmax(axis=1)]
        kept = np.flatnonzero((scores > _LOWEST_PROBABILITY) & (areas(boxes) > 0))
        kept = kept[one_per_object(boxes[kept], scores[kept], labels[kept])]
        return Detections(boxes[kept], scores[kept], labels[kept])


def in_a_photo(prompt: str) -> str:
    """Return a prompt as a caption, by which the OWL models find far more than by a bare name.

    >>> in_a_photo("Arctic fox"), in_a_photo("the moon"), in_a_photo("an aerial image of a ship")
    ('a photo of an arctic fox', 'a photo of the moon', 'an aerial image of a ship')
    """
    if re.search(r"\b(photo|photograph|picture|image) of\b", text := prompt.lower()):
        return text
    if not re.match(r"(an?|the) ", text):
        text = f"{'an' if text[0] in 'aeiou' else 'a'} {text}"
    return f"a photo of {text}"


def one_per_object(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> list[int]:
    """Return the rows, best first, of the boxes that show no object that a better one shows.

    Boxes of two classes must overlap more for that, since a rider overlaps a bicycle.
    """
    kept, rest = [], np.argsort(-scores, kind="stable")
    while len(rest):
        best, rest = rest[0], rest[1:]
        kept.append(best)
        most = np.where(labels[rest] == labels[best], _SAME_OBJECT, _SAME_OBJECT_OF_TWO_CLASSES)
        rest = rest[overlaps(boxes[best, None], boxes[rest])[0] <= most]
    return kept
