import pytest

from convserve.datasets import class_indices, class_samples, read_dataset, split_folders
from convserve.errors import DataError
from convserve.model.card import ModelCard, ResizeRule


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def card(labels, class_ids=None):
    return ModelCard(labels=labels, class_ids=class_ids, resize=ResizeRule(height=8, width=8))


def test_hidden_files_and_other_files_are_no_images(tmp_path):
    clutter = [".ipynb_checkpoints/1.jpg", "__MACOSX/cat/1.jpg", "cat/._1.jpg", "cat/.DS_Store", "cat/Thumbs.db"]
    touch(tmp_path, "cat/1.JPG", "cat/indoors/2.heic", "cat/notes.txt", "LICENSE.txt", *clutter)
    (tmp_path / "cat" / "again").symlink_to(tmp_path / "cat")
    assert [(sample.path.name, sample.name) for sample in class_samples(tmp_path)] == [
        ("1.JPG", "cat"),
        ("2.heic", "cat"),
    ]


def test_splits_are_found_in_any_usual_spelling(tmp_path):
    touch(tmp_path, "Training/cat/1.jpg", "valid/cat/1.jpg", "TEST/cat/1.jpg")
    assert {split: path.name for split, path in split_folders(tmp_path).items()} == {
        "train": "Training",
        "val": "valid",
        "test": "TEST",
    }


def test_a_class_may_be_called_train(tmp_path):
    touch(tmp_path, "train/1.jpg", "bus/1.jpg")
    assert split_folders(tmp_path) == {}


def test_folders_map_to_classes_by_name_or_id_never_by_position(tmp_path):
    touch(tmp_path, "10/a.jpg", "2/a.jpg", "cafe\u0301/a.jpg", "n02/a.jpg")
    model = card(["1", "2", "10", "caf\u00e9", "fish"], ["n06", "n05", "n04", "n03", "n02"])
    assert class_indices(class_samples(tmp_path), model) == [2, 1, 3, 4]


def test_an_unknown_or_ambiguous_class_is_an_error(tmp_path):
    touch(tmp_path, "crane/a.jpg")
    with pytest.raises(DataError, match="no class called 'crane'"):
        class_indices(class_samples(tmp_path), card(["cat", "dog"]))
    with pytest.raises(DataError, match="several classes called 'crane'"):
        class_indices(class_samples(tmp_path), card(["crane", "crane"], ["n1", "n2"]))


def test_what_is_passed_over_is_counted(tmp_path, capsys):
    touch(tmp_path, "train/cat/1.jpg", "train/cat/._1.jpg", "train/loose.jpg", "test/cat/1.jpg", "unsorted/2.jpg")
    (tmp_path / "train" / "dog").mkdir()
    assert {split: len(samples) for split, samples in read_dataset(tmp_path).splits.items()} == {"train": 1, "test": 1}
    notes = capsys.readouterr().err
    assert "Skipped 3 that" in notes
    assert f"Ignored {tmp_path / 'unsorted'}" in notes


@pytest.mark.parametrize(
    ("train", "test"),
    [("training_set", "test_set"), ("Train Data", "Test Data"), ("seg_train/seg_train", "seg_test/seg_test")],
)
def test_splits_as_archives_name_them(tmp_path, train, test):
    touch(tmp_path, f"{train}/cat/1.jpg", f"{test}/dog/1.jpg")
    splits = read_dataset(tmp_path).splits
    assert {split: samples[0].name for split, samples in splits.items()} == {"train": "cat", "test": "dog"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train/steam/1.jpg", "bus/1.jpg"], "may be a split, or a class like 'bus'"),
        (["train/1.jpg", "test/1.jpg"], "have no class folders"),
        (["val/cat/1.jpg", "valid/cat/1.jpg"], "both the val split"),
        (["1.jpg"], "no class folders with images"),
    ],
)
def test_a_layout_that_could_be_misread_is_an_error(tmp_path, files, message):
    touch(tmp_path, *files)
    with pytest.raises(DataError, match=message):
        read_dataset(tmp_path)
