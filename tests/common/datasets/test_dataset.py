import zipfile

import h5py
import numpy as np
import pytest

from deploykit import UsageError
from deploykit.common.core.classes import Classes
from deploykit.common.datasets.dataset import open_dataset
from deploykit.compiler.sources.timm_models import imagenet_classes
from tests.support import leaves

PETS = Classes(labels=("dog", "cat", "guinea pig"))


def folders(root, *names):
    for name in names:
        (root / name).mkdir()
        (root / name / "a.jpg").touch()
    return root


def test_class_folders_are_matched_by_name_not_by_order(tmp_path):
    assert open_dataset(folders(tmp_path, "Guinea_Pig", "cat"), PETS).labels == [2, 1]


def test_a_few_of_the_thousand_classes_get_their_own_indices(tmp_path):
    root = folders(tmp_path, "Carassius auratus", "n02012849", "n03126707_crane", "tabby")
    assert open_dataset(root, imagenet_classes()).labels == [1, 134, 517, 281]


def test_a_whole_set_of_unknown_folders_goes_by_sorted_order_with_a_warning(tmp_path, caplog):
    assert open_dataset(folders(tmp_path, "x", "y", "z"), PETS).labels == [0, 1, 2]
    assert "sorted order" in caplog.text


@pytest.mark.parametrize(
    ("names", "classes", "message"),
    [
        (["cat", "dgo", "guinea pig"], PETS, "no class 'dgo'"),
        (["x", "y"], PETS, "match none of the model's 3 labels"),
        (["crane"], imagenet_classes(), "names classes 134, 517"),
    ],
)
def test_folders_that_cannot_be_matched_are_refused(tmp_path, names, classes, message):
    with pytest.raises(UsageError, match=message):
        open_dataset(folders(tmp_path, *names), classes)


@pytest.mark.parametrize("name", ["a.npz", "a.h5"])
def test_arrays_give_their_images_and_labels(tmp_path, name):
    arrays = {"images": leaves(3), "labels": np.array([2, 0, 1])}
    np.savez(tmp_path / "a.npz", **arrays)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays)
    data = open_dataset(tmp_path / name, PETS).subset([2, 0])
    assert data.labels == [1, 2]
    assert np.array_equal(list(data), arrays["images"][[2, 0]])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": leaves(1)}, "no array named 'images'; it has x"),
        ({"images": leaves(1).transpose(0, 3, 1, 2)}, "uint8 NHWC"),
        ({"images": leaves(2), "labels": [1]}, "2 images but labels of shape"),
        ({"images": leaves(1), "labels": [3]}, "row 0: class 3 is outside the model's 0 to 2"),
    ],
)
def test_wrong_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UsageError, match=message):
        open_dataset(tmp_path / "a.npz", PETS)


def test_an_npz_larger_than_memory_gets_a_sentence(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("images.npy", "w") as member:
        header = {"descr": "|u1", "fortran_order": False, "shape": (10**10, 224, 224, 3)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(UsageError, match="does not fit in memory; save it as HDF5"):
        open_dataset(tmp_path / "a.npz", PETS)


def test_for_a_model_that_takes_clips_each_folder_of_frames_is_an_input(tmp_path, caplog):
    takes = [tmp_path / "clips" / name for name in ("cat/take0", "cat/take1", "dog/take0")]
    for take in takes:
        take.mkdir(parents=True)
        for number in range(3):
            (take / f"img_{number:05}.jpg").touch()
    (tmp_path / "list.txt").write_text("clips/cat/take0 1\nclips/cat/take1 1\nclips/dog/take0 0")
    for source in ("clips", "list.txt"):
        data = open_dataset(tmp_path / source, PETS, clips=True)
        assert (list(data), data.labels) == (takes, [1, 1, 0])
    assert "only photos" not in caplog.text

    (tmp_path / "photos").mkdir()
    open_dataset(folders(tmp_path / "photos", "cat", "dog"), PETS, clips=True)
    assert "holds only photos" in caplog.text


def two_takes(root, form):
    for take in ("take0", "take1"):
        (root / take).mkdir()
        for number in range(3):
            (root / take / form.format(number)).touch()
    return root


@pytest.mark.parametrize("form", ["{:04}_rgb.jpg", "frame_{:04}_left.jpg", "frame_{:04}_cam2.jpg"])
def test_frames_whose_number_is_not_at_the_end_get_one_warning(tmp_path, caplog, form):
    open_dataset(two_takes(tmp_path, form), None, clips=True)
    assert caplog.text.count(f"such as {form.format(0)} is not at its end") == 1


@pytest.mark.parametrize(
    ("form", "clips"), [("{:04}_rgb.jpg", False), ("cam2_{:04}.jpg", True), ("{0}_{0}9_photo.jpg", True)]
)
def test_other_folders_get_no_warning_about_frame_numbers(tmp_path, caplog, form, clips):
    open_dataset(two_takes(tmp_path, form), None, clips=clips)
    assert "not at its end" not in caplog.text


@pytest.mark.parametrize("name", ["list.txt", "a.npz", "a.h5"])
def test_the_advice_for_a_number_that_is_both_an_index_and_a_name_works(tmp_path, name):
    classes = Classes(labels=("0", "1", "10", "11", "2"))
    (tmp_path / "a.jpg").touch()

    def labels_read_from(label):
        (tmp_path / "list.txt").write_text(f"a.jpg {label}")
        np.savez(tmp_path / "a.npz", images=leaves(1), labels=[label])
        if name == "a.h5":
            with h5py.File(tmp_path / "new.h5", "w") as file:
                file.update({"images": leaves(1), "labels": [label]})
            (tmp_path / "new.h5").replace(tmp_path / name)
        return open_dataset(tmp_path / name, classes).labels

    with pytest.raises(UsageError, match="in the form index:2 or name:2"):
        labels_read_from(2)
    assert labels_read_from("index:2") == [2]
    assert labels_read_from("name:2") == [4]
    with pytest.raises(UsageError, match="no class 'index:5'"):
        labels_read_from("index:5")
