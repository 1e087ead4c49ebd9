"""Pairs of pictures, or of feature rows, that are related by look, by time or by their order."""

import re
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import pandas as pd
from scipy.sparse import coo_array

from dkt.learning.likeness import ODD_TERMS, Likeness, compare, outlines, textures
from dkt.learning.neighbours import nearest
from dkt.learning.signatures import SIGNATURE

LINK = np.dtype([("first", "i4"), ("second", "i4"), ("tie", "i1"), ("gap", "f4")])
BURST_SECONDS = 10
VISIT_SECONDS = 120
"""Photos further apart are neither copies nor neighbouring frames."""
BURST_PICTURES = 10
"""A group of up to so many is never cut or dissolved."""

_STOPPED_CLOCK = 30  # photos in one second
_SCENE_SHARE = 0.1  # of a set: a scene with more is a fixed camera's background
_NEAR = 0.7  # the distance of two outlines, from which their pictures are not compared
_CANDIDATES, _ROUNDS, _ROW_CANDIDATES, _PROBES = 2, 4, 16, 12
_HELD_ROWS = 2048  # whose differences are taken at once
_FEWEST_COLUMNS = 8  # with fewer, distinct rows are near by chance
_SURPRISE = 14  # minus the logarithm of the chance of a jump in distance


class Tie(IntEnum):
    """What a `LINK` rests on, from the firmest. Among equals, that with less `gap` is firmer."""

    SAME = 0
    COPY = 1
    BURST = 2
    SCENE = 3
    FRAME = 4


def by_value(values: np.ndarray) -> np.ndarray:
    """Link the rows that have the same value. None and "" are no value."""
    codes, distinct = pd.factorize(values)
    rows = np.flatnonzero(np.append(distinct.astype(object) != "", False)[codes])
    rows = rows[np.argsort(codes[rows], kind="stable")]
    return links_of(rows[:-1], rows[1:], Tie.SAME)[np.diff(codes[rows]) == 0]


def by_time(seconds: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """Link each photo to its camera's next, if that follows within `BURST_SECONDS`."""
    shots = pd.DataFrame({"camera": cameras, "time": seconds}).dropna()
    shots = shots[shots.groupby(["camera", "time"])["time"].transform("size") <= _STOPPED_CLOCK]
    rows = shots.sort_values(["camera", "time"]).index.to_numpy()
    links = links_of(rows[:-1], rows[1:], Tie.BURST, np.diff(seconds[rows]))
    return links[(cameras[rows[:-1]] == cameras[rows[1:]]) & (links["gap"] <= BURST_SECONDS)]


def by_look(signatures: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Link copies, and the pictures of a scene that few share. Rows of features count likewise."""
    _, distinct = np.unique(signatures["digest"], return_index=True)
    if signatures.dtype == SIGNATURE:
        links = _alike_in_rounds(signatures, distinct)
    else:
        links = near_rows(signatures["values"], labels, distinct)
    groups = components(len(signatures), links)
    crowded = np.bincount(groups)[groups] > _most_in_scene(len(groups))
    links = links[(links["tie"] != Tie.SCENE) | ~crowded[links["first"]]]
    if signatures.dtype == SIGNATURE and crowded.any():  # bursts before one background
        bursts = near_rows(outlines(signatures["grey"]), groups, np.flatnonzero(crowded))
        bursts = bursts[bursts["tie"] == Tie.COPY]
        bursts["tie"] = Tie.SCENE
        links = np.concatenate([links, bursts])
    return np.concatenate([by_value(signatures["digest"]), links])


def by_order(
    signatures: np.ndarray, labels: np.ndarray, names: Sequence[str], seconds: np.ndarray
) -> np.ndarray:
    """Link files that follow each other in a folder, where they look like frames of a clip.

    They do if they are much more alike than others of their class, or somewhat more and show one
    scene. Either must hold along a stretch, so that chance does not link them.
    """
    folders = pd.factorize(np.array([name.rpartition("/")[0] for name in names], object))[0]
    keys = [re.sub(r"\d+", lambda number: number[0].zfill(20), name) for name in names]
    rows = np.array(sorted(range(len(keys)), key=keys.__getitem__), int)
    are_pictures = signatures.dtype == SIGNATURE
    vectors = (outlines(signatures["grey"]) if are_pictures else signatures["values"])[rows]
    gaps = _distances(vectors[:-1], vectors[1:], np.arange(len(rows) - 1))
    links = links_of(rows[:-1], rows[1:], Tie.FRAME, gaps)
    adjacent = (np.diff(folders[rows]) == 0) & ~(np.abs(np.diff(seconds[rows])) > VISIT_SECONDS)
    others = _distances_in_class(vectors, labels[rows])[:-1]
    sharp = adjacent & (gaps < 0.8 * others[:, _PROBES // 4 - 1])
    dense = np.convolve(sharp, np.ones(11))[5:-5] >= 7
    linked = sharp & (np.convolve(dense, np.ones(11))[5:-5] > 0)
    if are_pictures:
        in_texture = np.linalg.norm(np.diff(textures(signatures["grey"])[rows], axis=0), axis=1)
        scene = adjacent & (np.minimum(gaps, in_texture) < _NEAR)
        scene[scene] = compare(signatures, rows[:-1][scene], rows[1:][scene]) > Likeness.NONE
        stretch = np.cumsum(~scene)[scene]
        lengths = np.bincount(stretch)
        nearer = np.bincount(stretch, (gaps < others[:, _PROBES // 2])[scene])
        linked[scene] |= ((lengths < BURST_PICTURES) | (nearer >= 0.75 * lengths))[stretch]
    return links[linked]


def alike_pictures(signatures: np.ndarray, rows: np.ndarray, families: np.ndarray) -> np.ndarray:
    """Link each of the `rows` to those of its nearest in other families that are copies or scenes.

    A picture is sought whole, by its middle, which finds crops, and by its texture.
    """
    grey = signatures["grey"]
    views = np.vstack([outlines(grey)[rows], outlines(grey, 0.07)[rows], textures(grey)[rows]])
    rows = np.tile(rows, 3)
    found, gaps = nearest(views, _CANDIDATES, families=families[rows], signed=ODD_TERMS)
    near = gaps < _NEAR
    ends = np.sort([rows[np.nonzero(near)[0]], rows[found[near]]], axis=0)
    _, distinct = np.unique(ends[0] * len(signatures) + ends[1], return_index=True)
    first, second = ends[:, distinct]
    likeness = compare(signatures, first, second)
    ties = np.where(likeness == Likeness.COPY, Tie.COPY, Tie.SCENE)
    return links_of(first, second, ties, gaps[near][distinct])[likeness > Likeness.NONE]


def near_rows(vectors: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Link those of the `rows` that are far nearer than a class's rows usually are.

    Among points spread in D dimensions, ``k D log(r[k + 1] / r[k])`` is exponentially distributed,
    where r[k] is the distance to the k-th neighbour. A copy lies before a jump that this rules out.
    """
    vectors = vectors[rows]
    if len(rows) < 4 or vectors.any(axis=0).sum() < _FEWEST_COLUMNS:
        return np.empty(0, LINK)
    usual = _distances_in_class(vectors, labels[rows])
    found, gaps = nearest(vectors, min(_ROW_CANDIDATES, len(rows) - 1))
    if not usual.any():
        return np.empty(0, LINK)
    scale = np.median(usual[usual > 0])
    jumps = np.diff(np.log(gaps.clip(1e-4 * scale)), axis=1) * np.arange(1, gaps.shape[1])
    dimensions = np.log(2) / max(np.median(jumps), 1e-3)
    gaps = gaps[:, :-1] / scale
    ends = (dimensions * jumps > _SURPRISE) & (jumps > 0.4 * np.arange(1, 1 + jumps.shape[1]))
    apart = np.logical_or.accumulate((ends & (gaps < 0.5))[:, ::-1], axis=1)[:, ::-1]
    linked = apart | (gaps < 0.3) & (dimensions >= 10)
    ties = np.where(apart & (gaps < 0.3), Tie.COPY, Tie.SCENE)[linked]
    return links_of(rows[np.nonzero(linked)[0]], rows[found[:, :-1][linked]], ties, gaps[linked])


def links_of(first: np.ndarray, second: np.ndarray, tie: object, gap: object = 0) -> np.ndarray:
    """Return a `LINK` for each pair."""
    links = np.empty(len(first), LINK)
    links["first"], links["second"], links["tie"], links["gap"] = first, second, tie, gap
    return links


def components(count: int, links: np.ndarray) -> np.ndarray:
    """Return a number from 0 for each of `count` rows, which linked rows share."""
    from scipy.sparse.csgraph import connected_components  # a prediction is spared the import

    graph = coo_array(
        (np.ones(len(links), bool), (links["first"], links["second"])), (count, count)
    )
    return connected_components(graph, directed=False)[1]


def _alike_in_rounds(signatures: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Search again from the groups that are large enough to fill their members' candidates."""
    links, families = np.empty(0, LINK), np.arange(len(signatures))
    for _ in range(_ROUNDS):
        new = alike_pictures(signatures, rows, families)
        links = np.concatenate([links, new])
        families = components(len(signatures), links)
        sizes = np.bincount(families)[families[rows]]
        rows = rows[(sizes > 1) & (sizes <= _most_in_scene(len(signatures)))]
        if not len(new) or not len(rows):
            break
    return links


def _most_in_scene(count: int) -> float:
    return max(BURST_PICTURES, _SCENE_SHARE * count)


def _distances_in_class(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return (rows, _PROBES), rising: the distances to random rows of the same class.

    Where the class is large enough, those are not the rows just before or after.
    """
    order, random = np.argsort(labels, kind="stable"), np.random.default_rng(0)
    starts, stops = (np.searchsorted(labels[order], labels, side) for side in ("left", "right"))
    places, sizes = np.argsort(order) - starts, stops - starts
    least = np.minimum(3, sizes // 2)
    steps = (random.integers(least, sizes - least + 1) for _ in range(_PROBES))
    probes = (order[starts + (places + step) % sizes] for step in steps)
    return np.sort([_distances(vectors, vectors, rows) for rows in probes], axis=0).T


def _distances(vectors: np.ndarray, others: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return how far each of the `vectors` is from its row of the `others`."""
    pieces = (slice(start, start + _HELD_ROWS) for start in range(0, len(rows), _HELD_ROWS))
    return np.concatenate([np.linalg.norm(vectors[p] - others[rows[p]], axis=1) for p in pieces])
