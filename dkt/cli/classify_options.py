"""The options of `dkt classify`, in the groups that its commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

Command = Callable[..., None]


def path_or_url(text: str) -> Path | str:
    """Keep a URL as text, since a `Path` would drop one of its slashes."""
    return text if "://" in text else Path(text)


def _file_or_count(text: str) -> Path | int:
    return int(text) if text.isdecimal() else Path(text)


def _option(panel: str, metavar: str | None, help: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel, **details)


_input = functools.partial(_option, "Inputs")
_knowledge = functools.partial(_option, "Knowledge")
_features = functools.partial(_option, "Features")
_training = functools.partial(_option, "Training")

Set = Annotated[
    Any,
    typer.Argument(
        parser=path_or_url,
        metavar="SET",
        help="A folder of images, a path,label table, a feature store, or features in an .npz.",
    ),
]
Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A model from train or run.")]
Labels = Annotated[Path | None, _input("FILE", "The labels of that set, if it holds none.")]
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
NewClasses = Annotated[Path | None, _input("FILE", "Classes that have no images, one a line.")]
Kind = Annotated[
    str | None, _features("KIND", "fisher+llc (the default), fisher, llc, bow-spm or bow.")
]
Encoder = Annotated[
    str | None, _features("hf:NAME", "A pretrained network, such as hf:facebook/dinov2-small.")
]
Preset = Annotated[str, _training("default|paper", "Whose settings to use.")]
Transfer = Annotated[
    bool,
    _training(None, "Train the nodes and attributes that new classes need, or one-vs-all alone."),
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
    options = dict(locals())
    from dkt.classify.knowledge.sources import Knowledge

    return Knowledge(**options)


def training(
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
) -> object:
    """Make the `Training` that the options describe."""
    options = dict(locals())
    from dkt.classify.svm.settings import Training

    return Training(**options)


def grouped(build: Callable[..., object]) -> Callable[[Command], Command]:
    """Give a command the options of `build`, and its result as the parameter of the same name."""
    added = inspect.signature(build).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            group = build(**{name: arguments.pop(name) for name in added})
            command(**arguments, **{build.__name__: group})

        own = dict(inspect.signature(command).parameters)
        del own[build.__name__]
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own.values(), *added.values())]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return run

    return decorate
