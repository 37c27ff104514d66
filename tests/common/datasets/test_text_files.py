"""Lists and label files as people save them."""

import json
import unicodedata

import pytest

from deploykit import UsageError
from deploykit.common.core.classes import Classes
from deploykit.common.datasets.kinds.classes import OneClass
from deploykit.common.datasets.label_files import read_label_file
from tests.support import write_video

read_list = OneClass().read_list
CLASSES = Classes(labels=("dog", "cat", "guinea pig"), aliases=(("n00000001",), ("n00000002",), ("n00000003", "a, b")))
NAMES = ["a.jpg", "my photos/café 1.jpg", "x,y;z.png"]


@pytest.fixture
def write(tmp_path):
    (tmp_path / "my photos").mkdir()
    for name in NAMES:
        (tmp_path / name).touch()

    def run(text, encoding="utf-8"):
        (tmp_path / "file.txt").write_bytes(text.encode(encoding))
        return tmp_path / "file.txt"

    return run


def rows(form, labels=(2, 0, 1), names=NAMES):
    return "".join(
        form.format(name, label, row=row) for row, (name, label) in enumerate(zip(names, labels, strict=True))
    )


@pytest.mark.parametrize(
    "text",
    [
        rows("{} {}\n"),
        rows("  {}   {} \r\n\r\n"),
        rows("{}\t{}\n"),
        rows("{} {}\r"),
        rows('"{}",{}\n'),
        rows('"{}";{}.0;;\n') + ";;;\n",
        rows('"{}" {}\n'),
        rows('{1},"{0}"\n'),
        "path label\n" + rows("{} {}\n"),
        "# made by hand\nValidation set\n\nfile\tclass\n" + rows("{}\t{}\n"),
        "sep=,\n,image,label,split\n" + rows('{row},"{}",{},val\n'),
        rows("{} {}\n", ["guinea pig", "Dog", "cat"]),
        rows("{} {}\n", ["n00000003", "n00000001", "n00000002"]),
        rows('"{}",{}\n', ["a, b", "dog", "cat"]),
        rows("{} {}\n").replace("/", "\\"),
        unicodedata.normalize("NFD", rows("{} {}\n")),
    ],
)
def test_each_form_of_a_list_gives_the_clean_result(write, tmp_path, text):
    assert read_list(write(text), CLASSES) == ([tmp_path / name for name in NAMES], [2, 0, 1])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_each_encoding_gives_the_clean_result(write, tmp_path, encoding):
    assert read_list(write(rows("{} {}\r\n"), encoding), CLASSES) == ([tmp_path / name for name in NAMES], [2, 0, 1])
    assert read_label_file(write("café\r\nthé\r\n", encoding), 2).labels == ("café", "thé")


def test_a_missing_file_is_kept_and_paths_alone_have_no_labels(write, tmp_path):
    assert read_list(write("gone 1.jpg 1\na.jpg 0"), CLASSES) == ([tmp_path / "gone 1.jpg", tmp_path / "a.jpg"], [1, 0])
    assert read_list(write("\n".join(NAMES)), CLASSES) == ([tmp_path / name for name in NAMES], None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg 0\n\na.jpg 3", "line 3: class 3 is outside"),
        ("a.jpg 0\na.jpg caat", r"line 2: the model has no class 'caat' \(did you mean 'cat'"),
        ("a.jpg 0\na.jpg", "line 2: 'a.jpg' has no label"),
        ("a.jpg 0\nTotal 1", "line 2: 'Total 1' names no photo or video"),
        ("b.jpg 0\nc.jpg 1", "line 1: 'b.jpg 0' names no file that exists"),
        ("a.jpg,0,1", "line 1: several columns could be the label"),
    ],
)
def test_a_wrong_list_gets_the_line_and_the_cause(write, text, message):
    with pytest.raises(UsageError, match=message):
        read_list(write(text), CLASSES)


@pytest.mark.parametrize(
    "text",
    [
        "dog\ncat, tabby\n747 jet\n",
        '\ufeff dog \r\n\r\n"cat, tabby"\r\n747 jet',
        "label\ndog\ncat, tabby\n747 jet",
        "0 dog\n1 cat, tabby\n2 747 jet",
        "1\tdog\n2\tcat, tabby\n3\t747 jet",
        'id,name\n2,747 jet\n0,dog\n1,"cat, tabby"',
        "index;name;remarks\n0;dog;good\n1;cat, tabby;\n2;747 jet;large",
        "dog;0\ncat, tabby;1\n747 jet;2",
        "0: 'dog',\n1: 'cat, tabby',\n2: '747 jet'",
        "n00000001 dog\nn00000002 cat, tabby\nn00000003 747 jet",
        'dog,"cat, tabby",747 jet',
        '["dog", "cat, tabby", "747 jet"]',
        '{"747 jet": 2, "dog": 0, "cat, tabby": 1}',
        '{"id2label": {"1": "cat, tabby", "0": "dog", "2": "747 jet"}}',
    ],
)
def test_each_form_of_a_label_file_gives_the_clean_result(write, text):
    assert read_label_file(write(text), 3).labels == ("dog", "cat, tabby", "747 jet")


@pytest.mark.parametrize("names", [("class 0", "class 1", "class 2"), ("0", "1", "2"), ("20 mph", "30 mph", "50 mph")])
def test_numbers_in_names_are_not_taken_for_indices(write, names):
    assert read_label_file(write("\n".join(names)), 3).labels == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dog\ncat", "holds 2 labels, but the model has 3 outputs"),
        ("My classes\nname\ndog\ncat\npig", "holds 5 labels, but the model has 3 outputs"),
        ("name\ndog\ncat", "line 1: 'name' looks like a header"),
        ("0 dog\n1 cat\n1 pig", "line 3: the index 1 is repeated"),
        ("id,name\n0,dog\n1,\n2,pig", "line 3: '1,' lacks its index or its name"),
        ("10,dog\n20,cat\n30,pig", "has the index 30 for 3 outputs"),
        ("0 dog\n1 cat\npig", "line 3: 'pig' has no index"),
        ('["dog",\n"cat" "pig"]', "line 2: this is not valid JSON"),
    ],
)
def test_a_wrong_label_file_gets_the_line_and_the_cause(write, text, message):
    with pytest.raises(UsageError, match=message):
        read_label_file(write(text), 3)


@pytest.mark.parametrize(
    "names", [("1 door", "2 door", "3 door"), ("1 cent", "2 euro", "5 dollar"), ("4:3", "16:9"), ("a", "#", ",", "b")]
)
def test_names_that_might_be_numbered_or_commented_stay_as_written(write, names):
    assert read_label_file(write("\n".join(names)), len(names)).labels == names


@pytest.mark.parametrize(
    "names", [("0 people", "1 person", "2 people or more"), ("1 dog", "2 cat", "3 pig"), ("Nexus 3", "Pixel 2", "Mi 1")]
)
def test_a_number_that_may_be_an_index_or_part_of_a_name_gets_advice_that_works(write, names):
    for count in (3, 4):  # a detector's labels are tried with its background and without
        with pytest.raises(UsageError, match=r"line 1: the number in .* may be an index or a part of the name"):
            read_label_file(write("\n".join(names)), count)
    assert read_label_file(write(json.dumps(names)), 3).labels == names


def test_a_short_file_that_counts_from_0_is_read_with_a_warning_and_a_long_one_without(write, caplog):
    names = tuple("abcdefghij")
    assert read_label_file(write("".join(f"{n} {name}\n" for n, name in enumerate(names, 1))), 10).labels == names
    assert read_label_file(write("pig,3\ncat,2\ndog,1"), 3).labels == ("dog", "cat", "pig")
    assert not caplog.text
    assert read_label_file(write("cat 1\ndog 0\npig 2"), 3).labels == ("dog", "cat", "pig")
    assert "took the number in 'cat 1' as its class's index" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ("Кошка", "Собака", "птица")),
        ("shift_jis", ("良品", "不良品")),
        ("cp1250", ("kočka", "kůň")),
        ("euc_kr", ("고양이", "강아지")),
        ("gbk", ("合格", "不合格")),
        ("cp1252", ("niño", "piña")),
        ("cp1252", ("über", "für")),
        ("cp1252", ("ação", "maçã")),
        ("utf-8", ("plain", "ascii")),
        ("utf-8", ("±", "§", "¶", "©")),
        ("utf-8", ("a\u202fb", "\u200cx")),
    ],
)
def test_short_label_files_are_read_in_their_own_encoding(write, caplog, encoding, names):
    assert read_label_file(write("\n".join(names) + "\n", encoding), len(names)).labels == names
    assert ("is not UTF-8" in caplog.text) == (encoding != "utf-8")


def test_the_last_byte_of_a_file_may_be_half_of_a_character(write):
    assert read_label_file(write("\ufeff合格\n社会", "utf-16-be"), 2).labels == ("合格", "社会")  # it ends in 0x1A


def test_a_line_that_names_a_file_is_no_comment(write, tmp_path):
    (tmp_path / "# 1.png").touch()
    expected = ([tmp_path / "# 1.png", tmp_path / "a.jpg"], [1, 0])
    assert read_list(write("# a.jpg 2\n# 1.png 1\na.jpg 0"), CLASSES) == expected


@pytest.mark.parametrize("suffix", ["", ".raw"])
@pytest.mark.parametrize("header", ["", "path label\n"])
def test_missing_files_in_the_first_lines_are_no_header(write, tmp_path, suffix, header):
    (tmp_path / f"here{suffix}").touch()
    files, labels = read_list(write(f"{header}gone{suffix} 1\nhere{suffix} 0\nlost{suffix} 2"), CLASSES)
    assert [file.stem for file in files] == ["gone", "here", "lost"]
    assert labels == [1, 0, 2]


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (lambda path: read_list(path, None), "a.jpg " * 12_000, "over the limit of 10,000"),
        (lambda path: read_list(path, None), "a.jpg " * 5, "names several files"),
        (lambda path: read_list(path, CLASSES), "a.jpg " + "9" * 5000, "has no class"),
        (lambda path: read_list(path, None), "x" * 9000, "names no file that exists"),
        (lambda path: read_label_file(path, 3), "x" * 200_000, "over the limit of 10,000"),
        (lambda path: read_label_file(path, 3), "[\n" * 100_000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_a_monstrous_line_gets_one_short_sentence(write, read, text, message):
    with pytest.raises(UsageError, match=message) as refusal:
        read(write(text))
    assert len(str(refusal.value)) < 600


def test_a_huge_file_or_a_video_is_not_read_as_a_list(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(UsageError, match="over the limit of 1,000 MB"):
        read_list(tmp_path / "huge", None)
    with pytest.raises(UsageError, match="is a photo or video, not a text file"):
        read_list(write_video(tmp_path / "a.mp4"), None)
