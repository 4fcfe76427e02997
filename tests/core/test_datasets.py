import pytest

from convserve.datasets import class_indices, read_dataset
from convserve.errors import DataError
from convserve.model.card import ModelCard, ResizeRule


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def layout(folder, *arguments, **options):
    splits = read_dataset(folder, *arguments, **options).splits
    return {split: [sample.name for sample in samples] for split, samples in splits.items()}


def card(labels, class_ids=None):
    return ModelCard(labels=labels, class_ids=class_ids, resize=ResizeRule(height=8, width=8))


def test_hidden_files_and_other_files_are_no_images(tmp_path):
    clutter = [".ipynb_checkpoints/1.jpg", "__MACOSX/cat/1.jpg", "cat/._1.jpg", "cat/.DS_Store", "cat/Thumbs.db"]
    touch(tmp_path, "cat/1.JPG", "cat/indoors/2.heic", "cat/notes.txt", "LICENSE.txt", *clutter)
    (tmp_path / "cat" / "again").symlink_to(tmp_path / "cat")
    assert [(sample.path.name, sample.name) for sample in read_dataset(tmp_path).scoring_samples] == [
        ("1.JPG", "cat"),
        ("2.heic", "cat"),
    ]


def test_splits_are_found_in_any_usual_spelling(tmp_path):
    touch(tmp_path, "Training/cat/1.jpg", "valid/cat/1.jpg", "TEST/cat/1.jpg")
    assert {split: samples[0].path.parts[-3] for split, samples in read_dataset(tmp_path).splits.items()} == {
        "train": "Training",
        "val": "valid",
        "test": "TEST",
    }


def test_a_class_may_be_called_train(tmp_path):
    touch(tmp_path, "train/1.jpg", "bus/1.jpg")
    assert layout(tmp_path) == {"all": ["bus", "train"]}


def test_folders_map_to_classes_by_name_or_id_never_by_position(tmp_path):
    touch(tmp_path, "10/a.jpg", "2/a.jpg", "cafe\u0301/a.jpg", "n02/a.jpg")
    model = card(["1", "2", "10", "caf\u00e9", "fish"], ["n06", "n05", "n04", "n03", "n02"])
    assert class_indices(read_dataset(tmp_path).scoring_samples, model) == [2, 1, 3, 4]


def test_an_unknown_or_ambiguous_class_is_an_error(tmp_path):
    touch(tmp_path, "crane/a.jpg")
    with pytest.raises(DataError, match="no class called 'crane'"):
        class_indices(read_dataset(tmp_path).scoring_samples, card(["cat", "dog"]))
    with pytest.raises(DataError, match="several classes called 'crane'"):
        class_indices(read_dataset(tmp_path).scoring_samples, card(["crane", "crane"], ["n1", "n2"]))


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


@pytest.mark.parametrize("wrapper", ["wrapped/wrapped", "archive/images", "train/train"])
@pytest.mark.parametrize("classes", [(), ("cat", "dog")])
def test_folders_around_the_data_are_looked_through(tmp_path, wrapper, classes):
    touch(tmp_path, f"{wrapper}/cat/1.jpg", f"{wrapper}/dog/1.jpg", f"{wrapper}/README.txt")
    assert list(layout(tmp_path, classes).values()) == [["cat", "dog"]]


def test_a_lone_class_with_subfolders_is_no_wrapper(tmp_path):
    touch(tmp_path, "train/cat/1.jpg", "train/dog/1.jpg", "test/cat/march/1.jpg")
    assert layout(tmp_path)["test"] == ["cat"]
    assert layout(tmp_path / "test", ["cat", "dog"]) == {"all": ["cat"]}


def test_two_levels_that_could_both_be_the_classes_need_a_word_or_a_model(tmp_path):
    touch(tmp_path, *(f"{kind}/{name}/1.jpg" for kind in ("color", "grey") for name in ("blight", "scab")))
    with pytest.raises(DataError, match=r"'color', 'grey', and these hold 'blight', 'scab' alike.*--class-depth"):
        read_dataset(tmp_path)
    inner, outer = {"all": ["blight", "scab"] * 2}, {"all": ["color", "color", "grey", "grey"]}
    assert layout(tmp_path, class_depth=2) == layout(tmp_path, ["blight", "scab"]) == inner
    assert layout(tmp_path, class_depth=1) == layout(tmp_path, ["color", "grey"]) == outer


def test_classes_with_subfolders_of_their_own_are_plain_classes(tmp_path):
    touch(tmp_path, "cat/tabby/1.jpg", "cat/images/1.jpg", "dog/pug/1.jpg", "dog/images/1.jpg")
    assert layout(tmp_path) == {"all": ["cat", "cat", "dog", "dog"]}


def test_splits_inside_the_class_folders(tmp_path):
    touch(tmp_path, "cat/train/1.jpg", "cat/train/2.jpg", "cat/test/3.jpg", "dog/Training/1.jpg", "dog/test/2.jpg")
    assert layout(tmp_path) == {"train": ["cat", "cat", "dog"], "test": ["cat", "dog"]}
