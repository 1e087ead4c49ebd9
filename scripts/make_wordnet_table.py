"""Derive the shipped table of WordNet's nouns, and its licence, from a WordNet 3.0 database.

Usage: python scripts/make_wordnet_table.py [/usr/share/wordnet]

The default folder is that of Debian's wordnet-base. The formats are described in wndb(5WN).
"""

import json
import lzma
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "dkt" / "classify" / "knowledge"
LINKS = {"@": "hypernyms", "@i": "instance_of", "%p": "parts"}


def records(path: Path) -> list[list[str]]:
    """Return the fields of each entry, without the licence above them or the definitions."""
    lines = path.read_text("ascii").splitlines()
    return [line.partition("|")[0].split() for line in lines if not line.startswith(" ")]


def derive(database: Path) -> dict[str, dict]:
    """Return the table: one mapping a column, whose values are lists joined by spaces."""
    table: dict[str, dict] = {name: {} for name in ("terms", "category", *LINKS.values())}
    for offset, category, _, count, *rest in records(database / "data.noun"):
        synset, end = f"n{offset}", 2 * int(count, 16)
        table["terms"][synset] = " ".join(rest[:end:2])
        table["category"][synset] = int(category)
        pointers = list(zip(rest[end + 1 :: 4], rest[end + 2 :: 4], strict=True))
        for symbol, column in LINKS.items():
            if targets := [f"n{target}" for kind, target in pointers if kind == symbol]:
                table[column][synset] = " ".join(targets)
    table["senses"] = {
        word: " ".join(f"n{offset}" for offset in rest[-int(count) :])
        for word, _, count, *rest in records(database / "index.noun")
    }
    table["singulars"] = {plural: first for plural, first, *_ in records(database / "noun.exc")}
    return table


def licence(database: Path) -> str:
    """Return the notice that heads the database's files, without its line numbers."""
    lines = (database / "data.noun").read_text("ascii").splitlines()
    return "".join(f"{line.strip().partition(' ')[2]}\n" for line in lines if line.startswith(" "))


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else "/usr/share/wordnet")
    text = json.dumps(derive(folder), separators=(",", ":"))
    (PACKAGE / "wordnet.json.xz").write_bytes(lzma.compress(text.encode()))
    (PACKAGE / "wordnet.LICENSE").write_text(licence(folder))
