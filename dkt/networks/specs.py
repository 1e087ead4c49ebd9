"""What a network is asked for, and the short names that stand for one."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from dkt.core.errors import InputError

Task = Literal["states", "embedding", "boxes"]

SMALLEST_SIZE, LARGEST_SIZE = 16, 2048


@dataclass(frozen=True)
class Spec:
    """A model on the Hugging Face hub or in a folder, and its use.

    Attributes
    ----------
    task
        ``states``: features from its last layer. ``embedding``: an image's place among texts.
        ``boxes``: the objects that it finds, of its own classes or by text prompts.
    size
        The side of the square into which the whole photo is squeezed. With None, a photo is scaled
        and cropped as the model's own settings say.
    """

    name: str
    task: Task
    size: int | None = None

    def __str__(self) -> str:
        return f"hf:{self.name}"

    def at_size(self, size: int) -> "Spec":
        """Return it for photos of `size` pixels a side."""
        if not SMALLEST_SIZE <= size <= LARGEST_SIZE:
            raise InputError(
                f"--image-size is {size}. Give {SMALLEST_SIZE} to {LARGEST_SIZE} pixels a side."
            )
        return replace(self, size=int(size))


SHORT_NAMES = {
    "dinov2": Spec("facebook/dinov2-small", "states", 224),
    "siglip": Spec("google/siglip-base-patch16-224", "embedding", 224),
    "detr": Spec("facebook/detr-resnet-50", "boxes"),
    "owlvit": Spec("google/owlvit-base-patch32", "boxes"),
}


def find_spec(text: str, task: Task) -> Spec | None:
    """Read ``hf:NAME`` or ``hf:FOLDER`` for `task`, or a short name, which has its own task."""
    scheme, _, name = text.partition(":")
    if scheme.lower() != "hf" or not name:
        return SHORT_NAMES.get(text.lower())
    folder = Path(name).expanduser()
    return Spec(str(folder.resolve()) if folder.is_dir() else name, task)


def words_of(name: str) -> str:
    """Return a class's name as plain words. Tokenizers delete the marks that join them.

    >>> words_of("Red_fox"), words_of("RoeDeer/young")
    ('red fox', 'roe deer young')
    """
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name)
    return " ".join(re.sub(r"[^\w',]+|_", " ", name).replace(",", ", ").lower().split())
