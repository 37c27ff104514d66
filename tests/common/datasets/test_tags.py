"""Tags, identities and yes-or-no labels as people save them."""

import json

import h5py
import numpy as np
import pytest

from deploykit import UsageError
from deploykit.common.core.classes import Classes
from deploykit.common.datasets.dataset import open_dataset, tag_names
from deploykit.common.datasets.kinds.classes import OneClass
from deploykit.common.datasets.splits import fold_of, of_class, stratified_subset

read_list = OneClass().read_list
PETS = Classes(labels=("dog", "cat", "guinea pig"))
TWO = Classes(labels=("good", "bad"))
FILES = ["a.jpg", "b 1.jpg", "c.jpg"]
TAGS = [[1, 0, 1], [0, 1, 0], [0, 0, 0]]
ONE_HOT = "id,path,cat,Guinea_Pig,dog\n0,a.jpg,0,1,1\n1,b 1.jpg,1,0,0\n2,c.jpg,0,0,0"


@pytest.fixture
def write(tmp_path):
    for name in FILES:
        (tmp_path / name).touch()

    def run(text, name="list.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return run


def tags(path, classes=PETS):
    matrix = open_dataset(path, classes, kind="tags").all_labels
    assert matrix.dtype == np.uint8
    return matrix.tolist()


def coco(names=("dog", "cat", "guinea pig"), **changes):
    content = {
        "images": [{"id": key, "file_name": name} for key, name in enumerate(FILES)],
        "categories": [{"id": key, "name": name} for key, name in zip((1, 7, 10), names, strict=True)][::-1],
        "annotations": [
            {"image_id": 0, "category_id": 1},
            {"image_id": 0, "category_id": 10, "iscrowd": 1},
            {"image_id": "1", "category_id": 7.0},
        ],
    }
    return json.dumps(content | changes)


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg dog guinea pig\nb 1.jpg cat\nc.jpg",
        "a.jpg 0 2\nb 1.jpg 1\nc.jpg",
        "a.jpg 2,0\nb 1.jpg 1\nc.jpg",
        "a.jpg,dog,guinea pig\nb 1.jpg,cat,\nc.jpg,,",
        "a.jpg\tdog; Guinea_Pig\nb 1.jpg\tcat\nc.jpg\tnan",
        "path,tags\na.jpg,dog|guinea pig\nb 1.jpg,cat\nc.jpg,",
        "path,tag1,tag2\na.jpg,0,2.0\nb 1.jpg,1,\nc.jpg,,",
        "fname,labels,is_valid\na.jpg,dog guinea_pig,True\nb 1.jpg,cat,False\nc.jpg,,False",
        ",path,tags\n0,a.jpg,\"['dog', 'guinea pig']\"\n1,b 1.jpg,['cat']\n2,c.jpg,[]",
        "path,tags\na.jpg,['dog' 'guinea pig']\nb 1.jpg,[np.int64(1)]\nc.jpg,[]",
        'path,tags\na.jpg,"[""d\\u006fg"", 2]"\nb 1.jpg,[1]\nc.jpg,[]',
        'a.jpg ["dog", "guinea pig"]\nb 1.jpg ["cat"]\nc.jpg []',
        'a.jpg,["dog", "guinea pig"]\nb 1.jpg,["cat"]\nc.jpg,[]',
        "a.jpg dog\nb 1.jpg cat\na.jpg guinea pig\nc.jpg",
        "image_name,tags\na,dog guinea pig\nb 1,cat\nc,",
        "id,image,tags\n1,a,dog|guinea pig\n2,b 1,cat\n3,c,",
        ONE_HOT,
        "path;dog;cat;guinea pig\na.jpg;1,0;0.0e+00;True\nb 1.jpg;0;TRUE;false\nc.jpg;0;0;0",
        "path cat dog guinea_pig\na.jpg 0 1 1\nb 1.jpg 1 0 0\nc.jpg 0 0 0",
        "path,2,1,0\na.jpg,1,0,1\nb 1.jpg,0,1,0\nc.jpg,0,0,0",
        "a.jpg,1,0,1\nb 1.jpg,0,1,0\nc.jpg,0,0,0",
        'path,labels\na.jpg,"[1, 0, 1]"\nb 1.jpg,"[0, 1, 0]"\nc.jpg,"[0, 0, 0]"',
    ],
)
def test_each_form_of_a_tag_list_gives_the_clean_result(write, text):
    path = write(text)
    assert tags(path) == TAGS
    unlabelled = open_dataset(path, None, kind="tags")
    assert [file.name for file in unlabelled] == FILES
    assert unlabelled.labels is None


@pytest.mark.parametrize(
    ("text", "classes", "message"),
    [
        ("a.jpg dog caat", PETS, r"line 1: the model has no class 'caat' \(did you mean 'cat'"),
        ("a.jpg 0 3", PETS, "class 3 is outside"),
        pytest.param("a.jpg,dog\n" * 201 + "c.jpg dog", PETS, "line 202: .* another separator", id="separators"),
        ("path,good,bad\na.jpg,1,-1", TWO, "line 2, column 'bad': -1 may mean"),
        ("path,good,bad\na.jpg,1,", TWO, "line 2, column 'bad': the cell is blank"),
        ("path,good,bad\na.jpg,1,0.7", TWO, "'0.7' is neither 0 nor 1"),
        ("path,good,Good,bad\na.jpg,1,0,0", TWO, "two columns for the class"),
        ("path,dog,cat\na.jpg,1,0", PETS, "no column for guinea pig"),
        ("path,x,y\na.jpg,1,0", TWO, "do not match the model's 2 classes"),
        ("a.jpg,0,1\nc.jpg,1,0", TWO, "could be class indices, or a 0 or 1 for each class"),
        ("a.jpg,0,0,0,1", PETS, "4 values of 0 or 1 for the model's 3 classes"),
        ("a.jpg,,,1\nc.jpg,1,,", PETS, "the cell is blank"),
    ],
)
def test_a_wrong_tag_list_gets_the_cause(write, text, classes, message):
    with pytest.raises(UsageError, match=message):
        tags(write(text), classes)


def test_zeros_and_ones_get_the_only_reading_that_fits(write):
    assert tags(write("a.jpg 0 1\nc.jpg 1"), TWO) == [[1, 1], [0, 1]]
    assert tags(write("a.jpg 0 1\nc.jpg 0 0"), TWO) == [[0, 1], [0, 0]]
    assert tags(write("a.jpg index:0 index:1"), TWO) == [[1, 1]]


def test_one_tagged_line_among_many_bare_paths_settles_the_separator(write):
    assert tags(write("c.jpg\na.jpg dog\n" + "c.jpg\n" * 200)) == [[0, 0, 0], [1, 0, 0]]


def test_a_model_without_names_takes_the_columns_in_order(write, caplog):
    with caplog.at_level("INFO"):
        assert tags(write(ONE_HOT), Classes.numbered(3)) == [[0, 1, 1], [1, 0, 0], [0, 0, 0]]
    assert "order of the columns" in caplog.text
    assert "ignored the columns id" in caplog.text


def test_data_declares_its_names_or_none(write, tmp_path):
    assert tag_names(write(ONE_HOT)) == ("cat", "Guinea_Pig", "dog")
    assert tag_names(write(coco(), "a.json")) == PETS.labels
    for text in ("path,tags\na.jpg,1", "a.jpg dog", "", "\0"):
        assert tag_names(write(text)) is None
    for path in (tmp_path, tmp_path / "gone", write("[", "a.json")):
        assert tag_names(path) is None


@pytest.mark.parametrize("folder", ["annotations", "annotations/images", "annotations/JPEGImages", "val2017"])
def test_coco_finds_its_images(tmp_path, folder):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / "a.jpg").touch()
    path = tmp_path / "annotations/instances_val2017.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(coco())
    assert tags(path) == TAGS
    assert read_list(path, None) == ([tmp_path / folder / name for name in FILES], None)


def test_coco_goes_by_name_and_else_by_sorted_id(write, caplog):
    assert tags(write(coco(("cat", "dog", "guinea pig")), "a.json")) == [[0, 1, 1], [1, 0, 0], [0, 0, 0]]
    assert not caplog.text
    assert tags(write(coco(("x", "y", "z")), "a.json")) == TAGS
    assert "ids give the order" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (coco(("cat", "dog", "cavy")), "of which cavy match none"),
        (coco(annotations=[{"image_id": 9, "category_id": 1}]), "no image has the id 9"),
        (coco(annotations=[{"image_id": 0, "category_id": 2}]), "no category has the id 2"),
        (coco(images=[{"id": 0, "file_name": "gone.jpg"}]), "Cannot find the images"),
        (coco(images=[{"id": 0}]), "`file_name` is missing"),
        ("[]", "no list named `images`"),
        ("{", "not valid JSON"),
    ],
    ids=range(7),
)
def test_a_wrong_coco_file_gets_the_cause(write, text, message):
    with pytest.raises(UsageError, match=message):
        tags(write(text, "a.json"))


def test_arrays_hold_a_matrix_of_tags(tmp_path):
    images = np.zeros((3, 4, 4, 3), np.uint8)
    np.savez(tmp_path / "a.npz", images=images, labels=np.array(TAGS, float))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(images=images, labels=np.array(TAGS, bool))
    assert tags(tmp_path / "a.npz") == tags(tmp_path / "a.h5") == TAGS
    with pytest.raises(UsageError, match='task="multilabel"'):
        open_dataset(tmp_path / "a.npz", PETS)
    with pytest.raises(UsageError, match=r"in shape \(3, 2\)"):
        tags(tmp_path / "a.npz", TWO)
    np.savez(tmp_path / "a.npz", images=images, labels=-np.array(TAGS))
    with pytest.raises(UsageError, match="row 0, column 0: -1"):
        tags(tmp_path / "a.npz")


def test_a_folder_is_a_tag_or_an_identity(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.jpg").touch()
    assert tags(tmp_path) == [[0, 1, 0], [1, 0, 0]]
    assert open_dataset(tmp_path, TWO, kind="identity").label_names == ("cat", "dog")


def test_identities_are_numbered_in_sorted_order(write):
    path = write("a.jpg Zoe Lee\nb 1.jpg 007\nc.jpg Zoe Lee")
    data = open_dataset(path, PETS, kind="identity")
    assert data.labels == [1, 0, 1]
    assert data.subset([0]).label_names == ("007", "Zoe Lee")
    assert open_dataset(path, None, kind="identity").labels is None


def test_two_classes_take_yes_and_no_unless_they_are_names(write):
    assert open_dataset(write("a.jpg TRUE\nb 1.jpg no\nc.jpg Yes"), TWO).labels == [1, 0, 1]
    assert open_dataset(write("a.jpg Yes\nc.jpg no"), Classes(labels=("yes", "no"))).labels == [0, 1]
    with pytest.raises(UsageError, match="no class 'yes'"):
        open_dataset(write("a.jpg yes"), PETS)


@pytest.mark.parametrize("text", ["a.jpg dog cat", "a.jpg,0,2", "path,tags\na.jpg,dog|cat", ONE_HOT, coco()])
def test_several_tags_for_a_classifier_advise_the_task(write, text):
    with pytest.raises(UsageError, match='task="multilabel"'):
        open_dataset(write(text, "a.json" if text[0] == "{" else "a.csv"), PETS)


def test_splits_of_tags_are_not_stratified(write):
    data = open_dataset(write(ONE_HOT), PETS, kind="tags")
    assert len(stratified_subset(data, 2, seed=0)) == 2
    assert [file.name for file in of_class(data, 2)] == ["a.jpg"]
    for groups in (None, r"^\w"):
        held_out = [file.name for fold in range(3) for file in fold_of(data, 3, fold, groups)[1]]
        assert sorted(held_out) == FILES
