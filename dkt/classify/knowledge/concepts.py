"""What relatedness is measured between: classes, and the parts that WordNet gives them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dkt.classify.knowledge.graphs import lineage
from dkt.classify.knowledge.names import name_key
from dkt.classify.knowledge.senses import plain_words
from dkt.classify.knowledge.wordnet import load_wordnet
from dkt.io.corpora import Document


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
        What WordNet says of it; empty if WordNet lacks it.
    """

    name: str
    terms: tuple[str, ...]
    description: str = ""


def make_concept(name: str, synset: str | None, definitions: Mapping[str, Document]) -> Concept:
    """Describe a class or part by its name and sense."""
    wordnet = load_wordnet()
    terms = [*(wordnet.terms(synset) if synset else ()), plain_words(name)]
    distinct = tuple(dict.fromkeys(filter(None, map(name_key, terms))))
    if synset is None:
        return Concept(name, distinct)
    broader = [term for parent in wordnet.parents(synset) for term in wordnet.terms(parent)]
    definition = definitions[synset].text.partition('; "')[0] if synset in definitions else ""
    return Concept(name, distinct, ", ".join([definition, *broader]))


def part_inventory(synsets: Iterable[str]) -> list[str]:
    """Return, sorted, the parts of `synsets` and of their ancestors (section 2.4)."""
    wordnet = load_wordnet()
    wholes = {node for synset in synsets for node in lineage(synset, wordnet.parents)}
    return sorted({part for whole in wholes for part in wordnet.parts(whole)})
