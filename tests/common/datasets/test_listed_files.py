"""The files that a list or a COCO file names are found by what is in the folder."""

import json

import pytest

from deploykit import UsageError
from deploykit.common.datasets.dataset import open_dataset


@pytest.fixture
def found(tmp_path):
    """Makes the files, writes the names as a list or as COCO, and returns the paths that are read."""

    def run(listing, names, files):
        for file in (*files.split(), listing):
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).touch()
        images = [{"id": key, "file_name": name} for key, name in enumerate(names.split())]
        text = json.dumps({"images": images}) if listing.endswith(".json") else names.replace(" ", "\n")
        (tmp_path / listing).write_text(text)
        data = open_dataset(tmp_path / listing, None)
        return " ".join(file.relative_to(tmp_path).as_posix() if file.exists() else "missing" for file in data)

    return run


FORMS = ["json", "csv"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("listing", "names", "wanted", "others"),
    [
        ("result", r"..\..\upload\4\a.png /srv/b.png", "images/a.png images/b.png", ""),
        ("labels", "a b.1", "part_1/a.jpg part_2/b.1.PNG", "a.xml"),
        ("labels", "A.JPG B.JPG", "a.jpg b.jpg", ""),
        ("val", "/old/cat/1.jpg /old/dog/1.jpg", "new/cat/1.jpg new/dog/1.jpg", ""),
        ("annotations/instances_val", "1.jpg 2.jpg", "pics/val/1.jpg pics/val/2.jpg", "pics/a/1.jpg pics/a/2.jpg"),
        ("ImageSets/Main/val", "a", "JPEGImages/a.jpg", "SegmentationClass/a.png"),
        ("train", "a", "scans/a.jpg", "train_masks/a.png"),
        ("notes/val", "a.jpg", "images/a.jpg", "other/a.jpg"),
        ("all", "a.jpg", "images/a.jpg", "drawn/a.jpg old/images/a.jpg"),
    ],
)
def test_a_name_finds_the_file_whose_path_ends_like_it(found, form, listing, names, wanted, others):
    assert found(f"{listing}.{form}", names, f"{wanted} {others}") == wanted


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("names", "files"),
    [
        ("/old/val/cat/1.jpg /old/val/cat/2.jpg", "val/cat/1.jpg train/cat/2.jpg"),
        ("val/1.jpg val/2.jpg", "val/1.jpg train/2.jpg"),
        ("1.jpg 2.jpg 1.jpg", "val/1.jpg train/1.jpg train/2.jpg"),
    ],
)
def test_a_missing_file_is_not_replaced_by_its_namesake(found, form, names, files):
    read = found(f"val.{form}", names, files).split()
    assert read[0].startswith("val/")
    assert read[1] == "missing"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("listing", "names", "files", "message"),
    [
        ("labels", "1.jpg", "left/1.jpg right/1.jpg", "'1.jpg' could be any of"),
        ("labels", "a", "a.jpg a.png", "'a' could be any of"),
        ("labels", "x/1.jpg y/1.jpg", "images/1.jpg", "'x/1.jpg' and 'y/1.jpg' both fit only"),
        ("mine/labels", "1.jpg", "theirs/1.jpg", "Cannot find the images|names no file that exists"),
    ],
)
def test_a_name_that_leaves_its_file_open_is_refused(found, form, listing, names, files, message):
    with pytest.raises(UsageError, match=message):
        found(f"{listing}.{form}", names, files)
