"""The options of `dkt classify`, in the groups that its commands share."""

import functools
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from dkt.cli.options import Overwrite, Seed, in_panel, path_or_url


def _file_or_count(text: str) -> Path | int:
    return int(text) if text.isdecimal() else Path(text)


_input = functools.partial(in_panel, "Inputs")
_knowledge = functools.partial(in_panel, "Knowledge")
_features = functools.partial(in_panel, "Features")
_training = functools.partial(in_panel, "Training")

_SET = "A folder of images, a path,label table, a feature store, or features in an .npz."
Set = Annotated[Any, typer.Argument(parser=path_or_url, metavar="SET", help=_SET)]
OptionalSet = Annotated[
    Any, typer.Argument(parser=path_or_url, metavar="[SET]", help=f"{_SET} A --mentor needs none.")
]
Pool = Annotated[Any, _input("IMAGES", "Unlabelled photos to learn from.", parser=path_or_url)]
MultiLabel = Annotated[
    bool, _input(None, "A table may give a photo several labels.", "--multi-label")
]
Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A model from train or run.")]
Labels = Annotated[
    Any, _input("FILE", "The labels of that set, if it holds none.", parser=path_or_url)
]
_place = functools.partial(typer.Option, parser=path_or_url)
StoreOut = Annotated[
    Any, _place(metavar="STORE", help="Where to write it: a path, or an s3:// or gs:// address.")
]
Codebook = Annotated[Any, _place(metavar="STORE|MODEL", help="Encode as this one was encoded.")]
LabelColumn = Annotated[
    str | None, _input("NAME", "The column of that set's labels, where several could be.")
]
Split = Annotated[str | None, _input("NAME", "The part of that set to take.")]
Groups = Annotated[
    str | None, _input("COLUMN|FILE", "What must stay together when rows are held out.")
]
Test = Annotated[Any, _input("SET", "The set to measure on.", parser=path_or_url)]
Val = Annotated[Any, _input("SET", "A set that judges the settings.", parser=path_or_url)]
Withhold = Annotated[
    Any,
    _input("FILE|N", "Classes whose images are kept out, for zero-shot.", parser=_file_or_count),
]
NewClasses = Annotated[
    Path | None,
    _input("FILE|FOLDER", "Further classes: names, a name,description table, or example photos."),
]
Kind = Annotated[
    str | None, _features("KIND", "fisher+llc (the default), fisher, llc, bow-spm or bow.")
]
Encoder = Annotated[
    str | None,
    _features(
        "NAME",
        "A pretrained network: dinov2, siglip, hf:NAME or hf:FOLDER. End it in @float32 or @int8 "
        "to fix its precision.",
    ),
]
ImageSize = Annotated[int | None, _features("N", "The pixels a side that the network sees.", min=1)]
Bits = Annotated[
    int | None, _features("16|4|2|1", "Bits a stored feature; by default 4 for Fisher and LLC.")
]


def knowledge(
    hierarchy: Annotated[
        Path | None, _knowledge("FILE", "A parent,child table or meta.mat, in place of WordNet.")
    ] = None,
    attributes: Annotated[Path | None, _knowledge("TABLE", "A class x trait table.")] = None,
    corpus: Annotated[
        list[Path] | None, _knowledge("PATH", "Text, JSON Lines or a MediaWiki dump. May repeat.")
    ] = None,
    captions: Annotated[
        list[Path] | None, _knowledge("PATH", "Captions or tags, an image a line. May repeat.")
    ] = None,
    wordnet: Annotated[
        Path | None, _knowledge("DIR", "A WordNet 3.0 database, for its definitions.")
    ] = None,
    relatedness: Annotated[
        Path | None, _knowledge("TABLE", "How related each two classes are.")
    ] = None,
    senses: Annotated[
        Path | None, _knowledge("TABLE", "A class,sense table that corrects WordNet senses.")
    ] = None,
) -> object:
    """Make the `Knowledge` that the options describe."""
    given = dict(locals())
    from dkt.classify.knowledge.sources import Knowledge

    return Knowledge(**given)


def options(
    kind: Kind = None,
    encoder: Encoder = None,
    image_size: ImageSize = None,
    bits: Bits = None,
    mentor: Annotated[
        str | None, _training("NAME", "Labels the pool by name: siglip, hf:NAME or hf:FOLDER.")
    ] = None,
    mentor_images: Annotated[
        int | None,
        _training("N", "Photos that the mentor sees; by default 200, or 4 a class.", min=1),
    ] = None,
    preset: Annotated[str, _training("default|paper", "Whose settings to use.")] = "default",
    transfer: Annotated[
        bool | None,
        _training(
            None,
            "Train nodes and attributes; by default only for knowledge or classes with no photos.",
            "--transfer/--no-transfer",
        ),
    ] = None,
    epochs: Annotated[int | None, _training("N", "Passes over the rows.")] = None,
    regularization: Annotated[float | None, _training("X", "Lambda.")] = None,
    step: Annotated[float | None, _training("X", "The first step size.")] = None,
    balance: Annotated[
        float | None, _training("X", "The weight of all negatives over that of all positives.")
    ] = None,
    joined: Annotated[
        bool | None,
        _training(None, "One SVM on all feature blocks, or one on each.", "--joined/--averaged"),
    ] = None,
    fast: Annotated[
        bool | None, _training(None, "Sample the negatives, or visit them all.", "--fast/--exact")
    ] = None,
    mean: Annotated[
        bool, _training(None, "Average the epochs' weights, or not.", "--mean-sgd/--plain-sgd")
    ] = True,
    replicas: Annotated[int, _training("R", "Copies on disjoint rows, averaged each epoch.")] = 1,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> object:
    """Make the `ClassifyOptions` that the options describe, but for their knowledge."""
    given = dict(locals())
    from dkt.classify.options import ClassifyOptions
    from dkt.classify.svm.columns import Training

    training = Training(**{field.name: given.pop(field.name) for field in fields(Training)})
    return ClassifyOptions(training=training, **given)
