import logging

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from dkt.classify.knowledge.facts import ClassKnowledge
from dkt.classify.knowledge.sources import Knowledge
from dkt.classify.methods.base import associate
from dkt.core.errors import InputError
from dkt.runtime.workers import Resources
from dkt.store.format import Format, read_group, write_store

KNOWN, NEW = ["horse", "tiger", "car"], ["zebra", "truck"]
TEXT = """The hoof of a horse. A horse eats grass.
The zebra's hoof. A zebra eats grass, like a horse.
A tiger hunts with its paws.
The wheel of the car turns on the road.
A truck's wheels wear the road more than a car's.
"""
TRAITS = """name,stripes,mass,moves on
Horse,no,500,hooves
Tiger,yes,200,paws
automobile,no,1400,wheels
Zebra,yes,450,hooves
"""


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def stored(facts, folder):
    write_store(folder / "facts", Format("test", 1), facts.to_datasets())
    return ClassKnowledge.from_datasets(lambda name: read_group(folder / "facts", name))


def closest(facts, source, name):
    return facts.similarities[source].to_pandas().loc[name].idxmax()


def active(facts, source, name):
    values = facts.attributes[source].sel({"class": [name]})
    return set(values["attribute"].values[associate(values, source)[0]])


@pytest.mark.usefixtures("no_database")
class TestWithoutDefinitions:
    def test_a_stored_model_gives_new_classes_what_training_would_have(self, tmp_path, write):
        text = write("text.txt", TEXT)
        knowledge = Knowledge(corpus=text, captions=[text], attributes=write("t.csv", TRAITS))
        together = knowledge.gather(KNOWN, NEW, tmp_path / "a")
        model = stored(knowledge.gather(KNOWN, [], tmp_path / "a"), tmp_path)
        later = Knowledge().extend(model, NEW, tmp_path / "b")

        assert later.skipped == together.skipped == {}
        assert later.hierarchy == together.hierarchy
        for name, dataset in together.to_datasets().items():
            if name not in ("hierarchy", "traits"):
                xr.testing.assert_identical(later.to_datasets()[name], dataset)
        for source in "table", "esa", "web", "image", "snippets":
            assert closest(later, source, "zebra") == "horse"
        assert active(later, "table", "zebra") == {"stripes", "mass <= 700", "moves on = hooves"}
        assert active(later, "holonyms", "truck") == {"wheel.n.01"}

    def test_class_order_makes_no_difference(self, tmp_path, write):
        knowledge = Knowledge(corpus=write("text.txt", TEXT))
        one = knowledge.gather(KNOWN, NEW, tmp_path)
        other = knowledge.gather(KNOWN[::-1], NEW[::-1], tmp_path)
        for source, values in one.similarities.items():
            xr.testing.assert_allclose(other.similarities[source].reindex_like(values), values)

    def test_skipped_methods_say_what_would_enable_them(self, tmp_path):
        skipped = Knowledge().gather(KNOWN, NEW, tmp_path).skipped
        assert len(skipped) == 10
        assert skipped["direct:image"] == "pass --captions"
        assert skipped["attributes:table"] == "pass --attributes"
        assert "wordnet-base" in skipped["attributes:esa"]

    def test_a_class_that_nothing_reaches_is_named_and_not_zero(self, tmp_path, write, caplog):
        facts = Knowledge(corpus=write("text.txt", TEXT)).gather(KNOWN, ["zzyzx"], tmp_path)
        assert facts.unreachable() == ["zzyzx"]
        assert "No source says anything of zzyzx" in caplog.text
        for values in *facts.attributes.values(), *facts.similarities.values():
            assert values[-1].isnull().all()

    def test_senses_are_shown_and_can_be_corrected(self, tmp_path, caplog):
        with caplog.at_level(logging.INFO):
            facts = Knowledge().gather(["car", "stork"], ["crane"], tmp_path)
        assert "crane: crane.n.04 (crane < lifting device)" in caplog.text
        mended = Knowledge(senses={"Crane": "crane.n.05"}).extend(facts, ["crane"], tmp_path)
        assert facts.hierarchy.nearest_known(["crane"], facts.known).tolist() == [[1, 0]]
        assert mended.hierarchy.nearest_known(["crane"], facts.known).tolist() == [[0, 1]]

    def test_new_rows_of_a_trait_sheet_meet_the_stored_thresholds(self, tmp_path, write, caplog):
        model = stored(
            Knowledge(attributes=write("t.csv", TRAITS)).gather(KNOWN, [], tmp_path), tmp_path
        )
        rows = write("new.csv", "name,Mass,Stripes\nzzyzx,9000,y\nqwrt,800,y\nhorse,1,yes\n")
        later = Knowledge(attributes=rows).extend(model, ["zzyzx", "qwrt"], tmp_path)
        assert active(later, "table", "zzyzx") == {"stripes", "mass > 700"}
        assert "cannot tell apart: zzyzx = qwrt" in caplog.text
        xr.testing.assert_identical(later.attributes["table"][:3], model.attributes["table"])

    def test_a_sense_given_in_training_holds_for_a_class_that_comes_later(self, tmp_path):
        knowledge = Knowledge(senses={"Crane": "crane.n.05", "bolt": "none"})
        model = stored(knowledge.gather(["car", "stork"], [], tmp_path), tmp_path)
        later = Knowledge().extend(model, ["crane", "bolt"], tmp_path)
        assert (later.senses["crane"], later.senses.get("bolt")) == ("n02012849", None)
        mended = Knowledge(senses={"crane": "crane.n.04"}).extend(model, ["crane"], tmp_path)
        assert mended.senses["crane"] == "n03126707"

    @pytest.mark.parametrize(
        ("header", "message"),
        [
            ("stripe,mass", "'stripe', where the model has 'stripes'"),
            ("a,b", "none of the model's"),
        ],
    )
    def test_new_rows_under_other_names_are_refused(self, tmp_path, write, header, message):
        model = Knowledge(attributes=write("t.csv", TRAITS)).gather(KNOWN, [], tmp_path)
        with pytest.raises(InputError, match=message):
            Knowledge(attributes=write("new.csv", f"name,{header}\nzzyzx,yes,9\n")).extend(
                model, ["zzyzx"], tmp_path
            )

    def test_too_many_traits_and_a_misshapen_measure_are_refused(self, tmp_path):
        wide = pd.DataFrame(np.ones((3, 5001), int), KNOWN)
        with pytest.raises(InputError, match="5,001 traits, and the limit is 5,000"):
            Knowledge(attributes=wide).gather(KNOWN, [], tmp_path)
        with pytest.raises(InputError, match="each of the 5 rows and 3 columns"):
            Knowledge(relatedness=lambda a, b: np.ones((3, 5))).gather(KNOWN, NEW, tmp_path)

    def test_new_rows_of_a_hierarchy(self, tmp_path, write):
        tree = write("tree.csv", "parent,child\nbeast,horse\nbeast,tiger\nmade,car\nmade,truck\n")
        model = stored(Knowledge(hierarchy=tree).gather(KNOWN, [], tmp_path), tmp_path)
        rows = write("new.csv", "parent,child\nBeast,zzyzx\n")
        later = Knowledge(hierarchy=rows).extend(model, ["zzyzx", "truck"], tmp_path)
        nearest = later.hierarchy.nearest_known(["zzyzx", "truck"], KNOWN)
        assert nearest.tolist() == [[1, 1, 0], [0, 0, 1]]

    def test_a_hierarchy_upside_down_is_refused(self, tmp_path, write):
        with pytest.raises(InputError, match="put the parent first"):
            Knowledge(hierarchy=write("t.csv", "horse,beast\ncar,made\n")).gather(
                KNOWN, [], tmp_path
            )

    def test_a_relatedness_table_or_measure_plugs_in(self, tmp_path):
        def same_length(rows, columns):
            return np.equal.outer(*([len(c.name) for c in side] for side in (rows, columns)))

        table = pd.DataFrame({"a": ["Zebra", "Zebra"], "b": ["tiger", "car"], "value": [1, 2]})
        model = stored(Knowledge(relatedness=table).gather(KNOWN, [], tmp_path), tmp_path)
        assert closest(Knowledge().extend(model, NEW, tmp_path), "table", "zebra") == "car"
        facts = Knowledge(relatedness=same_length).gather(KNOWN, ["bus"], tmp_path)
        assert closest(facts, "table", "bus") == "car"

    def test_a_model_does_not_name_the_home_folder(self, tmp_path, write, monkeypatch):
        facts = Knowledge(corpus=write("text.txt", TEXT)).prepare(KNOWN, [], tmp_path).facts
        monkeypatch.setenv("HOME", str(tmp_path))
        assert facts.to_datasets()[""].attrs["texts"]["corpus"] == ["~/text.txt"]
        assert stored(facts, tmp_path).texts == facts.texts

    def test_a_corpus_that_has_moved_is_named(self, tmp_path, write, caplog):
        model = Knowledge(corpus=write("text.txt", TEXT)).gather(KNOWN, [], tmp_path / "cache")
        (tmp_path / "text.txt").unlink()
        later = Knowledge().extend(model, NEW, tmp_path / "cache")
        assert "text.txt, which is not there now" in caplog.text
        assert later.coverage().loc["zebra"].sum() == 1

    def test_preparing_checks_the_inputs_and_writes_nothing(self, tmp_path, write):
        with pytest.raises(InputError, match=r"typo\.txt does not exist"):
            Knowledge(captions=tmp_path / "typo.txt").prepare(KNOWN, NEW, tmp_path / "work")
        step = Knowledge(corpus=write("text.txt", TEXT)).prepare(KNOWN, NEW, tmp_path / "work")
        available = Resources(workers=2, threads=1, memory=2**32)
        (plan,) = step.plan(available)
        assert (plan.name, plan.tasks, plan.disk) == ("index text.txt", 1, len(TEXT))
        assert not (tmp_path / "work").exists()

        assert closest(step.run(), "esa", "zebra") == "horse"
        assert step.plan(available) == []
        write("text.txt", TEXT * 2)
        assert len(step.plan(available)) == 1


def test_definitions_alone_relate_classes(tmp_path, database):
    facts = Knowledge(wordnet=database.parent).gather(KNOWN, ["lion", "bus"], tmp_path)
    for source in "esa", "snippets":
        assert [closest(facts, source, name) for name in ("lion", "bus")] == ["tiger", "car"]


def test_another_version_of_wordnet_is_refused(tmp_path, write):
    write("data.noun", "02086723 05 n 01 dog 0 000 | it barks\n")
    with pytest.raises(InputError, match=r"is not WordNet 3\.0"):
        Knowledge(wordnet=tmp_path).gather(KNOWN, [], tmp_path)
