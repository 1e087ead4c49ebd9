"""The public API and the command line, pinned: a line of api.txt may be added to, never broken."""

import inspect
from pathlib import Path

import typer.main

import dkt
from dkt.cli.app import app

ROOT = Path(__file__).parents[1]
METHODS = {
    "BoxSet": ["of_class", "where"],
    "Classifier": ["explain", "predict", "with_new_classes"],
    "Detector": ["detect", "save"],
    "MeanSGDClassifier": ["decision_function", "fit", "predict"],
}
MADE_BY_USERS = {"Knowledge", "MeanSGDClassifier", "Training"}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def python_lines():
    for name in dkt.__all__:
        thing = getattr(dkt, name)
        is_called = inspect.isfunction(thing) or name in MADE_BY_USERS
        yield name + (signature(thing) if is_called else "")
        for method in METHODS.get(name, []):
            yield f"{name}.{method}{signature(getattr(thing, method))}"


def command_lines(command, path):
    flags = [flag for each in command.params for flag in each.opts + each.secondary_opts]
    yield " ".join([path, *sorted(flag for flag in flags if flag.startswith("-"))])
    for name, below in sorted(getattr(command, "commands", {}).items()):
        yield from command_lines(below, f"{path} {name}")


def surface():
    return [*python_lines(), *command_lines(typer.main.get_command(app), "dkt")]


def test_the_public_surface_is_the_pinned_one():
    assert surface() == (ROOT / "tests/fixtures/api.txt").read_text().splitlines()


def test_every_public_name_is_in_the_manual():
    manual = (ROOT / "docs/api.md").read_text()
    assert [n for n in dkt.__all__ if f"`{n}`" not in manual and f"dkt.{n}" not in manual] == []
