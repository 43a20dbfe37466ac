"""A file gives each of its rows, and no other, or a message that says how to read it."""

import csv
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tables.files import save, table
from varlen import DataFile, VarlenError, measure

SENTENCES = [f"sentence number {at} of the file" for at in range(20)]
SPEECH = [["AB-001", "Some text, more", "Some text, more"], ["AB-002", '"Yes," he said, twice', "So, on"]]
SQUAD = {
    "version": "1.1",
    "data": [
        {
            "title": title,
            "paragraphs": [
                {"context": f"{title}{at}", "qas": [{"question": f"{title}{at}?{n}"} for n in range(at)]}
                for at in range(3)
            ],
        }
        for title in "ab"
    ],
}
QUESTIONS = [
    {"title": title, "context": f"{title}{at}", "question": f"{title}{at}?{n}"}
    for title in "ab"
    for at in range(3)
    for n in range(at)
]


def lines(rows, delimiter):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("closing", [4, 7, 19])
def test_where_both_readings_fit_the_error_names_the_argument(tmp_path, delimiter, order, closing):
    texts = [f'"{text}' if at == 3 else f'{text}"' if at == closing else text for at, text in enumerate(SENTENCES)]
    rows = [row[::order] for row in [("text", "label"), *((text, "x") for text in texts)]]
    path = save(tmp_path, "d.tsv", lines(rows, delimiter))
    with pytest.raises(VarlenError, match=r"line 5: .*Both readings.*quoted=True.*quoted=False"):
        DataFile(path)
    assert [row["text"] for row in DataFile(path, quoted=False)] == texts
    assert len(DataFile(path, quoted=True)) == len(texts) - closing + 3


def test_among_tabs_the_reading_that_gives_one_width_is_taken(tmp_path):
    rows = [{"name": f"n{at}", "text": "a table:\nbolt\t3\nnut\t4" if at == 7 else "plain"} for at in range(52)]
    path = save(tmp_path, "d.tsv", table(rows, "\t"))
    with pytest.raises(VarlenError, match="quoted=True"):
        DataFile(path)
    assert list(DataFile(path, quoted=True)) == rows
    rows[9]["text"] = "two\nlines"
    assert list(DataFile(save(tmp_path, "d.tsv", table(rows, "\t")))) == rows
    assert DataFile(save(tmp_path, "d.tsv", 'a\tb\n"Hi," he said\t1\n"Yes"\t2\n'))[1] == {"a": '"Yes"', "b": 2}
    with pytest.raises(VarlenError, match=r"Neither reading \(see lines 2, 3\)"):
        DataFile(save(tmp_path, "d.tsv", 'a\tb\n"Hi," he said\t1\nshort\n'))


CELLS = st.sampled_from(["Totals:\n2,apples\n3,pears", "a\tb\nc\td\ne\tf", "```", "# x"]) | st.text('a1 ,;|"\t\r\né')


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(CELLS, max_size=6), st.sampled_from(",;"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_what_csv_writer_wrote_is_read_as_written(tmp_path_factory, texts, delimiter, quoting):
    rows = [{"id": at, "text": text} for at, text in enumerate(["first", *texts])]
    content = table(rows, delimiter, quoting=quoting, lineterminator="\r\n")
    assert list(DataFile(save(tmp_path_factory.getbasetemp(), "written.csv", content))) == rows


def test_an_empty_text_in_a_table_of_one_column_is_a_row(tmp_path):
    rows = [{"text": text} for text in ("a", "", "b")]
    assert list(DataFile(save(tmp_path, "d.csv", table(rows, ",") + "\n"))) == rows


def test_no_text_with_a_comma_is_taken_for_the_header(tmp_path):
    data = DataFile(save(tmp_path, "d.csv", 'text\nyes, please\nno, thanks\n"well, maybe"\n'))
    assert (len(data), data[2]) == (3, {"text": "well, maybe"})
    with pytest.raises(VarlenError, match=r"line 2: .*2 cells.*quotes"):
        data[0]


@pytest.mark.parametrize("text", ["def f():\n\treturn 1", "a, b\nc, d\ne", 'two\n\n"lines"'])
@pytest.mark.parametrize("delimiter", "\t,")
def test_a_properly_quoted_cell_still_spans_lines(tmp_path, text, delimiter):
    rows = [{"id": 1, "text": text}, {"id": 2, "text": "b"}]
    assert list(DataFile(save(tmp_path, "d.csv", table(rows, delimiter)), quoted=True)) == rows


@pytest.mark.parametrize(
    ("name", "delimiter", "rows"),
    [
        ("metadata.csv", "|", SPEECH),
        ("metadata.csv", "|", SPEECH[:1]),
        ("metadata.csv", "|", [[f"AB-00{at}", "Some text, more", "Some text, more"] for at in range(5)]),
        ("sms.tsv", "\t", [["ham", "Ok then"], ["spam", "Win a prize"], ["ham", "See you"]]),
        ("pairs.txt", "\t", [["Go.", "Where do you want to go?"], ["Hi.", "It is good to see you."]]),
        ("short.tsv", "\t", [["ham", "Ok"], ["spam", "Win a prize, now"], ["ham", "See you at the gate"]]),
        ("clips.csv", ",", [["a.wav", "cat"], ["b.wav", "dog"]]),
        ("numbers.csv", ",", [[5.1, 3.5, "setosa"], [4.9, 3.0, "virginica"]]),
        ("labels.csv", ";", [["good", 1], ["bad", 0]]),
    ],
)
def test_a_table_without_a_header_asks_for_columns_and_then_gives_every_row(tmp_path, name, delimiter, rows):
    path, names = save(tmp_path, name, lines(rows, delimiter)), ["a", "b", "c"][: len(rows[0])]
    with pytest.raises(VarlenError, match=rf"line 1: .*{len(names)} columns with columns=.*--columns"):
        DataFile(path)
    assert list(DataFile(path, columns=names)) == [dict(zip(names, row)) for row in rows]
    with pytest.raises(VarlenError, match=f"has 7 names, and the rows have {len(names)}"):
        DataFile(path, columns=list("abcdefg"))


@pytest.mark.parametrize(
    "header", ["0,1", "name,score", "What did you like most?,How would you rate it?", "Review text,Stars (1-5)"]
)
def test_unusual_headers_are_headers(tmp_path, header):
    path = save(tmp_path, "d.csv", f"{header}\nThe food was very good,5\nNothing at all was good,1\n")
    assert len(DataFile(path)) == len(DataFile(path, columns=header.split(","))) == 2


def test_a_row_that_repeats_the_header_is_an_error_of_its_line(tmp_path):
    data = DataFile(save(tmp_path, "d.csv", "text,label\na,1\ntext,label\nb,2\n"))
    assert (len(data), data[2]) == (3, {"text": "b", "label": 2})
    with pytest.raises(VarlenError, match="line 3: this row repeats the header"):
        data[1]


@pytest.mark.parametrize("texts", [["a; b", "c; d", "e; f"], ["a;b", "c;d;e", "f;g"], ["x | y", "z | w"]])
@pytest.mark.parametrize("recipe", [None, "logs"])
def test_one_column_whose_texts_hold_another_delimiter(tmp_path, texts, recipe):
    path = save(tmp_path, "d.csv", "\n".join(["text", *texts]))
    assert [row["text"] for row in DataFile(path, recipe)] == texts


def test_indented_prose_is_no_table(tmp_path):
    assert len(DataFile(save(tmp_path, "d.txt", "\tTo be,\n\tor not\n\tto be\n"))) == 3


def test_the_rows_of_a_json_object(tmp_path):
    def opened(document, **options):
        return list(DataFile(save(tmp_path, "d.json", json.dumps(document, ensure_ascii=False)), **options))

    train, test = [{"image": "a"}, {"image": "b"}], [{"image": "c"}]
    assert opened({"description": "x", "labels": {"0": "air"}, "training": train, "test": ["c"]}) == train
    for both in {"training": train, "测试": test}, {"data": train, "items": test}:
        with pytest.raises(VarlenError, match=r"several lists.*rows=.*--rows"):
            opened(both)
        assert [opened(both, rows=key) for key in both] == [train, test]
    with pytest.raises(VarlenError, match=r"rows='splits\.train'"):
        opened({"version": 1, "splits": {"train": train}})
    assert opened({"splits": {"train": train}}, rows="splits.train") == train
    with pytest.raises(VarlenError, match="Did you mean 'training'"):
        opened({"training": train}, rows="trainig")
    by_id = {"u1": train[0], "u2": train[1]}
    with pytest.raises(VarlenError, match=r"rows='\*'"):
        opened(by_id)
    assert (opened(by_id, rows="*"), opened(by_id, rows=".")) == (train, [by_id])
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    assert opened(chat) == [chat]


def test_rows_inside_rows_get_the_keys_around_them(tmp_path):
    path = save(tmp_path, "d.json", json.dumps(SQUAD))
    data = DataFile(path, rows="data.paragraphs.qas")
    assert (list(data), data.__getitems__([5, 0])) == (QUESTIONS, [QUESTIONS[5], QUESTIONS[0]])
    assert len(DataFile(path)) == 2
    recipe = {"fields": {"x": {"kind": "text", "tokenizer": "bytes", "pair": ["question", "context"]}}}
    assert list(DataFile(path, recipe)) == QUESTIONS
    with pytest.raises(VarlenError, match=r"rows='data\.paragraphs\.qas'"):
        measure(recipe, DataFile(path))
    each_line = save(tmp_path, "d.jsonl", "\n".join(map(json.dumps, SQUAD["data"])))
    assert list(DataFile(each_line, rows="paragraphs.qas")) == QUESTIONS


@pytest.mark.parametrize("gap", [" ", "\t"])
def test_conll_gives_sentences_and_under_another_name_a_message(tmp_path, gap):
    text = '-DOCSTART- O\n\nEU B-ORG\nrejects O\n\n\n# O\n1 O\n" O\n\nPeter B-PER\n'.replace(" ", gap)
    assert list(DataFile(save(tmp_path, "d.conll", text))) == [
        {"tokens": ["EU", "rejects"], "tags": ["B-ORG", "O"]},
        {"tokens": ["#", "1", '"'], "tags": ["O", "O", "O"]},
        {"tokens": ["Peter"], "tags": ["B-PER"]},
    ]
    assert DataFile(tmp_path / "d.conll", columns=["words", "ner"])[2] == {"words": ["Peter"], "ner": ["B-PER"]}
    for name in "d.txt", "d.tsv", "d.csv":
        with pytest.raises(VarlenError, match=r"end the file's name in \.conll"):
            DataFile(save(tmp_path, name, text))


@pytest.mark.parametrize("tags", [("det", "noun", "verb"), (0, 3, 0)])
def test_tags_in_lower_case_or_as_numbers_are_noticed_too(tmp_path, tags):
    sentences = [lines(zip(("The", noun, "sat"), tags), " ") for noun in ("cat", "dog", "hen", "fox", "owl")]
    with pytest.raises(VarlenError, match=r"\.conll"):
        DataFile(save(tmp_path, "d.txt", "\n".join(sentences)))
    assert len(DataFile(save(tmp_path, "d.conll", "\n".join(sentences)))) == 5


def test_conllu_keeps_words_alone(tmp_path):
    words = [("1-2", "Don't", "_"), ("1", "Do", "AUX"), ("2", "n't", "PART"), ("2.1", "go", "VERB"), ("3", "#", "SYM")]
    sentence = "# sent_id = 1\n# text = Don't #\n" + lines([[at, w, w, tag, *"______"] for at, w, tag in words], "\t")
    data = DataFile(save(tmp_path, "d.conllu", f"# newdoc\n\n{sentence}\n{sentence}4\tcut\n"))
    assert (len(data), data[0]["tokens"], data[0]["upos"]) == (2, ["Do", "n't", "#"], ["AUX", "PART", "SYM"])
    with pytest.raises(VarlenError, match="line 18: the line has 2 columns; expected 10"):
        data[1]


@pytest.mark.parametrize(
    ("name", "options"), [("d.jsonl", {"columns": ["a"]}), ("d.csv", {"rows": "a"}), ("d.csv", {"columns": "a,b"})]
)
def test_an_option_that_does_not_fit_is_refused(tmp_path, name, options):
    with pytest.raises(VarlenError, match=next(iter(options))):
        DataFile(save(tmp_path, name, '{"a": 1}\n'), **options)


def test_the_fence_around_a_pasted_table_is_no_row(tmp_path):
    (tmp_path / "d.csv").write_text("```csv\ntext,label\ngood film,1\nbad film,0\n```\n")
    assert list(DataFile(tmp_path / "d.csv")) == [{"text": "good film", "label": 1}, {"text": "bad film", "label": 0}]


@pytest.mark.parametrize("header", ["word,,meaning", "Word:,Kind:,Meaning:", ",kind,meaning"])
def test_an_odd_header_over_words_costs_no_row(tmp_path, header):
    assert (
        len(DataFile(save(tmp_path, "d.csv", f"{header}\ncat,noun,pet\nrun,verb,hurry\nred,adjective,colour\n"))) == 3
    )


@pytest.mark.parametrize(
    "content",
    [
        "word,kind\ncat,noun,\nrun,verb,\nred,adjective,\n",
        "word,kind,\ncat,noun,\nrun,verb,checked\nred,adjective,\n",
        "Report\nDate,2024-01-02\n\nword,kind\ncat,noun\nrun,verb\nred,adjective\n",
    ],
    ids=["rows end in a delimiter", "a remark in a column without a name", "export details"],
)
def test_the_header_is_found_without_numbers_below_it(tmp_path, content):
    assert [row["word"] for row in DataFile(save(tmp_path, "d.csv", content))] == ["cat", "run", "red"]


def test_a_missing_number_in_the_first_row_is_no_columns_name(tmp_path):
    with pytest.raises(VarlenError, match=r"line 1: .*no header"):
        DataFile(save(tmp_path, "d.csv", "good,n/a\nbad,1.5\nfine,2\n"))


def test_rows_along_a_path_keep_their_escapes_and_their_encoding_is_checked(tmp_path):
    assert list(DataFile(save(tmp_path, "d.json", r'{"data": [{"a": "\ud83d"}]}'))) == [{"a": "\ud83d"}]
    with pytest.raises(VarlenError, match="line 2: unknown encoding"):
        DataFile(save(tmp_path, "d.json", '{"data":\n[{"a": "é"}]}'.encode("cp1252")))


@pytest.mark.parametrize(
    ("title", "rows"),
    [
        ("Reviews, spring 2024", "word,kind\ncat,noun\nrun,verb\nred,adjective\n"),
        ("Exported:,today", "word,kind\ncat,noun\nrun,verb\nred,adjective\n"),
        ("Reviews", "word;kind\ncat;noun\nrun;verb\nred;adjective\n"),
        ("Stars (1-5)", "x\n3\n2\n1\n"),
    ],
)
def test_a_row_that_may_be_the_header_or_a_title_is_an_error_that_columns_settles(tmp_path, title, rows):
    path, names = save(tmp_path, "d.csv", f"{title}\n{rows}"), re.split("[,;]", rows.split()[0])
    with pytest.raises(VarlenError, match=r"line 1: .* may be the header, or a title .*columns="):
        DataFile(path)
    assert list(DataFile(path, columns=names)) == list(DataFile(save(tmp_path, "clean.csv", rows)))
    assert len(DataFile(path, columns=names)) == 3


def test_many_numbers_below_a_word_tell_a_title_from_the_header(tmp_path):
    data = DataFile(save(tmp_path, "d.csv", "My ratings\nstars\n" + "3\n" * 10))
    assert list(data) == [{"stars": 3}] * 10


def test_rows_above_one_that_spells_the_given_columns_are_kept(tmp_path):
    data = DataFile(save(tmp_path, "d.csv", "cat,noun\nword,kind\nrun,verb\n"), columns=["word", "kind"])
    assert [row["word"] for row in data] == ["cat", "word", "run"]
