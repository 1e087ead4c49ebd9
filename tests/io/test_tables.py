import csv
import io
import re
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkt.core.errors import InputError
from dkt.io.tables import read_names, read_rows, read_table, to_numbers, write_table

COLUMNS = {"path": ("file name",), "label": ("class",)}
EXPECTED = [["a 1.jpg", "NA"], ["b.jpg", "giant panda"]]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def save(text, name="table.csv"):
        (folder / name).write_bytes(text.encode())
        return folder / name

    return save


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na 1.jpg,NA\nb.jpg,giant panda",
        "\ufeffFile_Name;CLASS\r\na 1.jpg;NA\r\n;\r\nb.jpg;giant\u00a0panda\r\n;\r\n",
        "sep=|\nlabel|notes|path\nNA|x, y|a 1.jpg\ngiant panda||b.jpg\n",
        "Photos, 2024\n\n# Exported: today\n\tpath\tlabel\n\ta 1.jpg\tNA\n\tb.jpg\tgiant panda\n",
        '"path", "label" \r"a 1.jpg", "NA" \r"b.jpg", "giant panda" \r',
        "#,path,label\n1,a 1.jpg,NA\n#,path,label\n2,b.jpg,giant panda\n",
        "Photos,\n,\na 1.jpg,NA\nb.jpg,giant panda\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(saved, text):
    assert read_table(saved(text), COLUMNS, headerless=True).to_numpy().tolist() == EXPECTED


def test_a_workbook_gives_its_largest_sheet(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet()
    for row in ["Photos"], [], [None, "Path", "Label"], *([None, *row] for row in EXPECTED):
        sheet.append(row)
    sheet["XFD50000"].number_format = "0.0"
    book.save(tmp_path / "table.xlsx")
    table = read_table(tmp_path / "table.xlsx", COLUMNS)
    assert table.to_numpy().tolist() == EXPECTED
    assert table.index.tolist() == [4, 5]


def workbook(path, *, hidden=(), merged=(), **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
    for cells in merged:
        sheet.merge_cells(cells)
    book.save(path)
    return path


def test_a_workbook_gives_the_one_visible_sheet_that_has_the_columns(tmp_path):
    sheets = {"old": [list(COLUMNS), *[["c.jpg", "x"]] * 5], "new": [list(COLUMNS), *EXPECTED]}
    sheets["notes"] = [["who", "what"], *[["a", "b"]] * 9]
    path = workbook(tmp_path / "a.xlsx", hidden=["old"], **sheets)
    assert read_table(path, COLUMNS).to_numpy().tolist() == EXPECTED
    with pytest.raises(InputError, match="on the sheets 'old' and 'new'"):
        read_table(workbook(path, **sheets), COLUMNS)


@pytest.mark.parametrize(
    ("kind", "stored", "pending", "label"),
    [
        ("", "<v/>", True, None),
        (' t="str"', "", False, None),
        ("", "<v>0</v>", True, None),
        ("", "<v>0</v>", False, "0"),
        (' t="str"', "<v></v>", False, ""),
        (' t="str"', "<v>fox</v>", True, "fox"),
    ],
)
def test_a_formula_needs_its_stored_result(tmp_path, kind, stored, pending, label):
    sheets = {"rows": [list(COLUMNS), ["a.jpg", "=C2"]], "sums": [["total", "=1+1"]]}
    with zipfile.ZipFile(workbook(tmp_path / "a.xlsx", **sheets)) as book:
        parts = {name: book.read(name).decode() for name in book.namelist()}
    with zipfile.ZipFile(path := tmp_path / "b.xlsx", "w") as book:
        for name, text in parts.items():
            text = re.sub("><f>C2</f>.*?</c>", f"{kind}><f>C2</f>{stored}</c>", text)
            book.writestr(name, text if pending else text.replace('fullCalcOnLoad="1"', ""))
    if label is None:
        with pytest.raises(InputError, match="sheet rows: the formula in B2 has no stored result"):
            read_table(path, COLUMNS)
    else:
        assert read_table(path, COLUMNS).to_numpy().tolist() == [["a.jpg", label]]


def test_a_merged_cell_is_in_all_that_it_spans_unless_it_is_a_title(tmp_path):
    rows = [["Title"], ["name", "day", "night"], ["a", "x", "y"], ["b", None, "z"], ["c", "w"]]
    path = workbook(tmp_path / "a.xlsx", merged=["A1:C1", "B3:B4", "B5:C5"], rows=rows)
    assert read_rows(path) == [rows[1], rows[2], ["b", "x", "z"], ["c", "w", "w"]]


def test_a_wide_header_over_short_rows_costs_no_more_than_its_file(saved):
    path = saved("path,label," + ",".join(f"c{n}" for n in range(4000)) + "\na,b" * 4000)
    tracemalloc.start()
    assert read_table(path, COLUMNS).shape == (4000, 2)
    with pytest.raises(InputError, match="line 1: there are 4,002 cells"):
        read_rows(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_quotation_marks_in_a_file_of_tabs_are_text(saved):
    rows = read_rows(saved('a\tb\n"Old" oak\t5"\n"x ""y"""\t"z\n'))
    assert rows == [["a", "b"], ['"Old" oak', '5"'], ['x "y"', '"z']]


def test_how_a_table_was_read_is_told(saved, caplog):
    caplog.set_level("INFO")
    read_table(saved("Class,File name\nfox,a.jpg\n"), COLUMNS, what="labels")
    assert "as labels: path from 'File name', label from 'Class'; 1 rows." in caplog.text


def test_a_data_frame_reads_like_a_file():
    frame = pd.DataFrame({"Class": [7, 8], "Path": ["a.jpg", None]})
    assert read_table(frame, COLUMNS).to_numpy().tolist() == [["a.jpg", "7"], ["", "8"]]


def test_spaces_separate_only_where_they_do_so_on_every_line(saved):
    def read(text):
        return read_table(saved(text), COLUMNS, optional=["label"], headerless=True)["path"]

    assert read("a.jpg 7\nb.jpg 8\n").tolist() == ["a.jpg", "b.jpg"]
    assert read("a 1.jpg\nb.jpg\n").tolist() == ["a 1.jpg", "b.jpg"]


def test_a_value_that_is_also_a_column_name_stays_a_value(saved):
    table = read_table(saved("a.jpg,bottle\nb.jpg,label\n"), COLUMNS, headerless=True)
    assert table["label"].tolist() == ["bottle", "label"]


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        ("", "table.csv", "is empty"),
        ("path,kind\na,b\n", "table.csv", "no column named label or class. Line 1 has: path, kind"),
        ('path,label\n"a,b\nc,d\n', "table.csv", "line 2.*quotation marks"),
        ("path,label", "table.xlsx", "not a readable workbook"),
        ("path,label", "table.xls", "Save it as .xlsx or CSV"),
        ("path,label\na,crow\nb,fox, red\n", "table.csv", "line 3: there are 3 cells for 2"),
        ("a,crow\nb,fox, red\nc,owl\n", "table.csv", "line 2: there are 3 cells for 2"),
        ("path,label,note\na,crow,\nb,fox, red,\n", "table.csv", "line 3: there are 4 cells"),
        ("foto,ort,tier\na,north,fox\n", "table.csv", "line 1: foto, ort, tier is more than"),
        ("path,label (old),Label (new)\na,b,c\n", "table.csv", r"'label \(old\)', 'Label"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_table_gets_its_cause(saved, text, name, cause):
    with pytest.raises(InputError, match=cause):
        read_table(saved(text, name), COLUMNS, headerless=True)


@given(
    st.lists(
        st.lists(st.from_regex(r"[a-c1][a-c,;|\" ]{0,4}[a-c1]", fullmatch=True), min_size=3),
        max_size=6,
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "Title\n\n"]),
)
def test_rows_survive_any_dialect(saved, body, separator, newline, title):
    rows = [["one", "two", "three"], *(row[:3] for row in body)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=newline).writerows(rows)
    assert read_rows(saved(title + text.getvalue())) == rows


@given(st.text(',;\t|"\n\r #=a1\0', max_size=40), st.booleans())
def test_any_text_gives_a_rectangle_or_a_message(saved, text, spaces):
    try:
        rows = read_rows(saved(text), spaces=spaces)
    except InputError as error:
        assert "table.csv" in str(error)
    else:
        assert len({len(row) for row in rows}) <= 1


def numbers(*cells, **options):
    return to_numbers(pd.DataFrame({"x": cells}, index=range(1, len(cells) + 1)), "f", **options)


def test_numbers_as_people_type_them():
    assert numbers("1,5", "\u22122", "1e2", "1,250").ravel().tolist() == [1.5, -2, 100, 1.25]
    assert numbers("1.250", "", blank=0).ravel().tolist() == [1.25, 0]


@pytest.mark.parametrize(
    "cells", [("1", "n/a"), ("1", ""), ("1", "inf"), ("2.5", "1,234"), ("2,5", "1.234")]
)
def test_a_doubtful_number_is_named(cells):
    with pytest.raises(InputError, match=f"line 2: x is {cells[1]!r}"):
        numbers(*cells)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("giant panda\n\nrat \r\n", "list.txt"),
        ("Species To Add\n\ngiant panda\nrat\n", "list.txt"),
        ("giant panda, rat\n", "list.txt"),
        ("  1\tgiant panda\n  2\trat\n", "list.txt"),
        ("Unseen classes\n\ngiant panda\nrat\n", "list.txt"),
        ("Unseen:\n# chosen at random\ngiant panda\nrat\n", "list.txt"),
        ("Report\n\nClass\ngiant panda\nrat\n", "list.csv"),
        ("notes;Name\nbig;giant panda\n;rat\n", "list.csv"),
    ],
)
def test_a_list_reads_the_same_however_it_was_typed(saved, text, name):
    assert read_names(saved(text, name)) == ["giant panda", "rat"]


def test_a_name_is_not_mistaken_for_a_header_or_split_at_its_comma(saved):
    assert read_names(saved("cap\nlabel\ntench, Tinca\n", "a.txt")) == [
        "cap",
        "label",
        "tench, Tinca",
    ]
    assert read_names(saved("red fox\n\nwolf\nlynx\n", "a.txt")) == ["red fox", "wolf", "lynx"]
    assert read_names(saved("name\naddress\n", "a.txt"), header=False) == ["name", "address"]


def test_text_that_looks_like_a_formula_stays_text(tmp_path):
    names = ["=1+1", "+x", "-x", "@SUM(A1)", "'=kept", "../x", "<script>", "plain"]
    write_table(pd.DataFrame({"=head": names, "value": -np.arange(8.0)}), tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        written = list(csv.reader(file))
    assert not [row for row in written if row[0].startswith(("=", "+", "-", "@"))]
    assert written[2][1] == "-1.0"
    assert [row[0] for row in read_rows(tmp_path / "out.csv")] == ["=head", *names]
