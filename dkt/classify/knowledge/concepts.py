"""What relatedness is measured between: classes, and the parts that WordNet gives them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice

from dkt.classify.knowledge.graphs import levels_above, lineage
from dkt.classify.knowledge.names import name_key
from dkt.classify.knowledge.senses import plain_words
from dkt.classify.knowledge.wordnet import load_wordnet
from dkt.io.corpora import Document

_LEVELS_ABOVE = 3
_WORDY = re.compile(r"[a-z]{2}|[^\x00-\x7f]")  # labels such as 7 and b are no words to look for


@dataclass(frozen=True)
class Concept:
    """A class or an attribute, as a relatedness measure sees it.

    Attributes
    ----------
    name
        The class's name as the user gave it, or the attribute's sense name.
    terms
        The words and phrases that mean it.
    description
        Its definition and the terms of its nearer hypernyms; empty if WordNet lacks it.
    """

    name: str
    terms: tuple[str, ...]
    description: str = ""


def make_concept(name: str, synset: str | None, definitions: Mapping[str, Document]) -> Concept:
    """Describe a class or part by its name and sense."""
    wordnet = load_wordnet()
    terms = [*(wordnet.terms(synset) if synset else ()), plain_words(name)]
    distinct = tuple(dict.fromkeys(filter(_WORDY.search, map(name_key, terms))))
    if synset is None:
        return Concept(name, distinct)
    levels = islice(levels_above(synset, wordnet.parents), 1, 1 + _LEVELS_ABOVE)
    broader = [term for level in levels for node in sorted(level) for term in wordnet.terms(node)]
    definition = definitions[synset].text.partition('; "')[0] if synset in definitions else ""
    return Concept(name, distinct, ", ".join([definition, *broader]))


def part_inventory(synsets: Iterable[str]) -> list[str]:
    """Return, sorted, the parts of `synsets` and of their ancestors (section 2.4)."""
    wordnet = load_wordnet()
    wholes = {node for synset in synsets for node in lineage(synset, wordnet.parents)}
    return sorted({part for whole in wholes for part in wordnet.parts(whole)})
