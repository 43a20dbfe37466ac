import pytest

from tests.tables.files import save, table
from varlen.errors import VarlenError
from varlen.io.tables import DataFile


def column(tmp_path, cells, field=None, delimiter=","):
    path = save(tmp_path, "d.csv", table([{"id": "a", "X ": cell} for cell in cells], delimiter))
    values = [row["x"] for row in DataFile(path, field and {"fields": {"x": field}})]
    return repr(values)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", " -2 ", "1e3", "１２．５", "−4"], [1, -2, 1000.0, 12.5, -4]),
        (["42", "007"], ["42", "007"]),
        (["42", "a word", ""], ["42", "a word", ""]),
        (["1", "", "n/a", "NaN"], [1, None, None, float("nan")]),
        (["0,5", "1,234", "1.234"], [0.5, 1.234, 1234]),
        (["0.5", "1,234", "1.234", "1,234.5"], [0.5, 1234, 1.234, 1234.5]),
        (["1\xa0234,5"], [1234.5]),
        (["TRUE", "false"], [True, False]),
        (["[1, 2]", "[3 4]", "['a', \"b'\"]", ""], [[1, 2], [3, 4], ["a", "b'"], None]),
        (["['a' 'b']"], ["['a' 'b']"]),
        (["[sic]", "[1]"], ["[sic]", "[1]"]),
        (["1"] * 20 + ["#DIV/0!"], [1] * 20 + ["#DIV/0!"]),
    ],
)
def test_the_whole_column_decides(tmp_path, cells, values):
    assert column(tmp_path, cells) == repr(values)


@pytest.mark.parametrize(
    ("field", "cells", "values"),
    [
        ({"kind": "text", "tokenizer": "bytes"}, ["42", "1.50", ""], ["42", "1.50", ""]),
        ({"kind": "text", "tokenizer": "bytes"}, ['["Paris", "Bob"]'], ['["Paris", "Bob"]']),
        ({"kind": "text", "tokenizer": "bytes"}, ["[5, 6]"], [[5, 6]]),
        ({"kind": "text", "tokenizer": "bytes", "optional": True}, ["a", ""], ["a", None]),
        ({"kind": "text"}, ["42", "1 2", "3,4", "[5]"], [[42], [1, 2], [3, 4], [5]]),
        ({"kind": "array"}, ["[[0.5, 1]]"], [[[0.5, 1]]]),
        ({"kind": "label"}, ["01", "2", "two"], [1, 2, "two"]),
        ({"kind": "label", "classes": ["2", "1", "none"]}, ["1", " 2", "none"], [1, 2, "none"]),
        ({"kind": "image", "optional": True}, ["12", " a b\\c ", ""], ["12", "a b\\c", None]),
    ],
)
def test_the_recipe_outranks_the_look_of_the_cells(tmp_path, field, cells, values):
    assert column(tmp_path, cells, field) == repr(values)


def test_a_comma_that_could_mean_either_is_refused_unless_semicolons_tell(tmp_path):
    assert column(tmp_path, ["1,234", "2"], delimiter=";") == "[1.234, 2]"
    with pytest.raises(VarlenError, match=r"line 2: column 'X'.*'1,234' may mark decimals or thousands"):
        column(tmp_path, ["1,234", "2"])


def test_the_recipes_keys_find_a_header_under_any_preamble(tmp_path):
    path = save(tmp_path, "d.csv", "Exported by,someone\nGroup,Other\ntext,label\na,1\n")
    recipe = {"fields": {"text": {"kind": "text", "tokenizer": "bytes"}, "label": {"kind": "label"}}}
    assert list(DataFile(path, recipe)) == [{"text": "a", "label": 1}]


def test_a_list_of_words_stays_a_list_for_a_follower(tmp_path):
    path = save(tmp_path, "d.csv", table([{"words": '["Paris", "Bob"]', "tags": "[1, 2]"}]))
    fields = {"words": {"kind": "text", "tokenizer": "bytes"}, "tags": {"kind": "sequence_label", "follows": "words"}}
    assert list(DataFile(path, {"fields": fields})) == [{"words": ["Paris", "Bob"], "tags": [1, 2]}]


@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        (["1,5 2,5", "3,5", "4"], "array", [[1.5, 2.5], [3.5], [4]]),
        (["[1,5 2,5]", "[1,5; 2,25]"], "array", [[1.5, 2.5], [1.5, 2.25]]),
        (["1,5", "1,2,3"], "array", [[1, 5], [1, 2, 3]]),
        (["1,5", "2"], "text", [[1, 5], [2]]),
    ],
)
def test_commas_in_lists_among_semicolons(tmp_path, cells, kind, values):
    assert column(tmp_path, cells, {"kind": kind}, ";") == repr(values)


@pytest.mark.parametrize(("cell", "delimiter"), [("1,5 2,5", ","), ("[1,5 2,5]", "\t"), ("1,5", ";")])
def test_a_comma_in_a_list_that_could_mean_either_is_refused(tmp_path, cell, delimiter):
    with pytest.raises(VarlenError, match=r"line 2: column 'X'.*decimals or separate"):
        column(tmp_path, [cell], {"kind": "array"}, delimiter)
