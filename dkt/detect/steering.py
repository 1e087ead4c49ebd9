"""Which labelled pictures a model had a hand in. It cannot be measured fairly on those.

They were chosen for its doubts, their labels began as its guesses, and of an export only those
count on which it was wrong. So some pictures are offered blind: without its choice or its guesses.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dkt.core.errors import InputError
from dkt.io.annotations.box_set import BLIND, STEERED, BoxSet
from dkt.io.tables import read_table

TABLE = "suggestions.csv"
FOR_TESTING = "for testing, so without guesses"


def in_export(labels: BoxSet, name: str) -> Path | None:
    """Return the file `name` of the export that the pictures lie in, if there is one."""
    folders = dict.fromkeys(picture.source.rpartition("/")[0] for picture in labels.pictures)
    homes = (home for folder in folders for home in Path(folder).parents[:2])
    return next((path for home in homes if (path := home / name).exists()), None)


def with_steering(labels: BoxSet, *, guessed: bool = False) -> BoxSet:
    """Add what an export's table says. With `guessed`, a model has boxed all but the blind."""
    reasons = {}
    if table := in_export(labels, TABLE):
        with suppress(InputError):  # a table of the user's own
            rows = read_table(table, {"name": (), "reason": ()})
            reasons = dict(zip(rows["name"], rows["reason"], strict=True))
    steering = {}
    for picture in labels.pictures:
        if (reason := reasons.get(Path(picture.source).stem, "")) == FOR_TESTING:
            steering[picture.source] = BLIND
        elif guessed or "the model" in reason:
            steering[picture.source] = STEERED
    return replace(labels, steering=steering | dict(labels.steering))


def without_blind(found: BoxSet) -> BoxSet:
    """Return an export without the empty pictures that its model was not shown."""
    if not in_export(found, TABLE):
        return found
    steering, boxed = with_steering(found).steering, set(found.boxes["picture"])
    places = enumerate(found.pictures)
    return found.take(n for n, p in places if n in boxed or steering.get(p.source) != BLIND)
