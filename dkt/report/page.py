"""The look of charts, and the HTML file that holds its own style and pictures."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from hashlib import sha256
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from dkt.core.text import hide_secrets, some
from dkt.io.output import atomic_write
from dkt.report.runs import Run
from dkt.report.verdict import Verdict, Word
from dkt.store.runs import read_record

# Okabe and Ito's colours, which stay distinct to colour-blind readers.
BLUE, GREEN, ORANGE, RED, PURPLE = "#0072b2", "#009e73", "#e69f00", "#d55e00", "#cc79a7"
GREY, INK, RULE, PAPER = "#6b7280", "#1f2937", "#e5e7eb", "#fefefe"
_IN_THE_DARK = {BLUE: "#56b4e9", GREY: "#9ca3af", INK: "#e5e7eb", RULE: "#343b47", PAPER: "#15181e"}
_INKED = "text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"
# Text stays text, so the browser finds a font for the scripts that matplotlib's lacks.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "dkt", "legend.facecolor": PAPER}
_STYLE |= dict.fromkeys(_INKED, INK)
_TYPES = "dict", "list", "tuple", "ndarray", "DataFrame"  # what a run records of such an input
CHART_INCHES = 4.8, 3.5
_FOLDERS = re.compile(r"(?:file://|(?<![^\s=(\[\"',:])(?!//))~?/(?:(?:(?! /)[^/\n])+/)+(?=[^/\s])")


def write_page(
    run: Run,
    template: str,
    verdict: Verdict | None = None,
    omit: Collection[str] = (),
    **contents: object,
) -> Path:
    """Fill a template, add the run's settings but those to `omit`, and write ``report.html``.

    The script of ``NAME.html``, which is the only one that the page may run, is ``NAME.js``.
    """
    loader = jinja2.PackageLoader("dkt.report")
    templates = jinja2.Environment(
        loader=loader,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"jpeg": jpeg, "number": _number}
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    folder, code = Path(run).absolute(), template.replace(".html", ".js")
    record = read_record(folder)
    script = loader.get_source(templates, code)[0] if code in loader.list_templates() else ""
    text = templates.get_template(template).render(
        name=folder.name,
        record=record,
        verdict=verdict,
        spell=without_folders,
        used=_settings(record["settings"] | {"versions": record["versions"]}, omit),
        script=script,
        script_hash=base64.b64encode(sha256(script.encode()).digest()).decode(),
        **contents,
    )
    with atomic_write(folder / "report.html") as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")
    return folder / "report.html"


def svg(plot: Callable[..., Axes], *arguments: object, height: float = CHART_INCHES[1]) -> str:
    """Return what a plotting function draws, as the address of an image that holds it.

    The image follows the reader's theme wherever it has one of this module's colours.
    """
    file = io.BytesIO()
    with rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((CHART_INCHES[0], height), layout="constrained")
        plot(*arguments, ax=figure.subplots())
        figure.savefig(file, format="svg", metadata={"Date": None}, transparent=True)
    rules = "".join(
        f'[style*="{paint}: {light}"]{{{paint}:{dark}!important}}'
        for light, dark in _IN_THE_DARK.items()
        for paint in ("fill", "stroke")
    )
    theme = f"@media (prefers-color-scheme:dark){{{rules}}}</style>"
    return _address("svg+xml", file.getvalue().replace(b"</style>", theme.encode(), 1))


def chart(ax: Axes | None, title: str, x_label: str, y_label: str = "") -> Axes:
    """Return `ax`, or new axes, titled and labelled."""
    ax = ax or new_axes(CHART_INCHES)
    ax.set_title(literal(title), loc="left", fontweight="bold", fontsize=11)
    ax.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color=RULE)
    return ax


def finish(ax: Axes, if_empty: str) -> Axes:
    """Give a chart its legend, or say why there is nothing on it."""
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize=9, framealpha=0.85, edgecolor="none")
    else:
        ax.text(0.5, 0.5, if_empty, ha="center", color=GREY, transform=ax.transAxes)
    return ax


def literal(text: str) -> str:
    """Return users' text such that matplotlib does not read ``$...$`` in it as mathematics."""
    return text.replace("$", r"\$")


def new_axes(inches: tuple[float, float]) -> Axes:
    """Return the axes of a new figure of pyplot's."""
    from matplotlib import pyplot  # Picks a screen backend, which a report must not need.

    return pyplot.subplots(figsize=inches, layout="constrained")[1]


def jpeg(rgb: np.ndarray, quality: int = 85) -> str:
    """Return the address of an image that holds a picture."""
    file = io.BytesIO()
    Image.fromarray(rgb).save(file, "JPEG", quality=quality)
    return _address("jpeg", file.getvalue())


def _address(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _number(value: float | None, form: str = ",.1f") -> str:
    return "\N{EN DASH}" if pd.isna(value) else format(value, form).replace("-", "\N{MINUS SIGN}")


def without_folders(word: Word) -> str:
    """Return a word with no absolute path's folders and no password: people pass reports on."""
    return _FOLDERS.sub("\N{HORIZONTAL ELLIPSIS}/", hide_secrets(str(word)))


def _settings(settings: Mapping[str, object], omit: Collection[str]) -> dict[str, str]:
    """Return in words each setting that has a value."""
    words = {key: _in_words(key, value) for key, value in settings.items() if key not in omit}
    return {key: text for key, text in words.items() if text}


def _in_words(key: str, value: object) -> str:
    if isinstance(value, dict):
        parts = (
            (without_folders(name), _in_words(name, item), item) for name, item in value.items()
        )
        return some(
            (f"{n} ({t})" if isinstance(v, dict) else f"{n}: {t}" for n, t, v in parts if t), 50
        )
    if isinstance(value, list) and key.endswith("frames"):
        steps = zip(("from {:,}", "up to {:,}", "one in {:,}"), value, strict=True)
        return ", ".join(form.format(number) for form, number in steps if number is not None)
    if isinstance(value, list):
        return some(filter(None, (_in_words("", item) for item in value)), limit=50)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None or isinstance(value, float):
        return "" if value is None else f"{value:.4g}"
    return "given in Python" if key and value in _TYPES else without_folders(str(value))
