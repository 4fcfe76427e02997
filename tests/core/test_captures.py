"""Reading a capture folder: only what a person has moved has a label."""

import shutil
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from convserve.datasets import UnlabelledError, read_dataset
from convserve.datasets.captures import spelled
from convserve.errors import DataError
from convserve_service.capture.folder import CaptureFolder
from kit import colour_folders, plain


def capture(root, *labels, shade=0, model="m"):
    """An image as the server keeps it."""
    before, folder = set(root.rglob("*.png")), CaptureFolder(root, 1e6)
    with folder.turn():
        folder.keep(plain((shade, 0, 0)), ".png", spelled([model]), spelled(labels), {})
    folder.close()
    (path,) = set(root.rglob("*.png")) - before
    return path


def move(path, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return Path(shutil.move(path, folder))


def confirm(path):
    return move(path, path.parents[2] / "reviewed" / path.parent.name)


def labels_in(data, **options):
    return {sample.path.name: sample.labels for sample in read_dataset(data, **options).scoring_samples}


@pytest.mark.parametrize("given_as", ["whole", "model", "archive", "copy without the log"])
def test_only_images_that_were_moved_have_labels(tmp_path, monkeypatch, capsys, given_as):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    root = tmp_path / "captures"
    right, wrong, new, beside, nested, *_ = (capture(root, "cat", shade=shade) for shade in range(7))
    confirm(right)
    move(wrong, root / "m/reviewed/dog")
    move(new, root / "m/reviewed/100%cotton")
    move(beside, root / "m/guessed/dog")
    move(nested, root / "m/reviewed/cat/monday")
    (root / "m/reviewed/dog/own.png").write_bytes(plain("blue"))
    data = {
        "whole": lambda: root,
        "model": lambda: root / "m",
        "archive": lambda: Path(shutil.make_archive(tmp_path / "sent", "zip", tmp_path, "captures")),
        "copy without the log": lambda: shutil.copytree(root / "m", tmp_path / "copy/of/m").parents[1],
    }[given_as]()
    moved = {right: "cat", wrong: "dog", new: "100%cotton", beside: "dog", nested: "cat", Path("own.png"): "dog"}
    assert labels_in(data) == {path.name: (label,) for path, label in moved.items()}
    assert "Left out 2 in" in capsys.readouterr().err


@pytest.mark.parametrize("part", ["", "m", "m/guessed"])
def test_guesses_alone_are_no_labels(tmp_path, part):
    capture(tmp_path, "cat")
    capture(tmp_path, "dog", shade=1)
    with pytest.raises(UnlabelledError, match=r"its 2 guesses are not labels; move each image"):
        read_dataset(tmp_path / part, ["cat", "dog"])


def test_guesses_that_were_copied_into_other_data_are_left_out(tmp_path, capsys):
    data, guess = colour_folders(tmp_path / "data"), capture(tmp_path / "captures", "red")
    shutil.copytree(guess.parents[1], data, dirs_exist_ok=True)
    assert len(labels := read_dataset(data).scoring_samples) == 12
    assert guess.name not in [sample.path.name for sample in labels]
    assert "Left out 1 in" in capsys.readouterr().err


def test_a_class_called_reviewed_does_not_make_a_capture_folder(tmp_path):
    (colour_folders(tmp_path) / "red").rename(tmp_path / "reviewed")
    assert {sample.name for sample in read_dataset(tmp_path).scoring_samples} == {"reviewed", "green", "blue"}


ODD = ["../../x", ".", "..", "", " a ", "a/b", "a%2Fb", "a + b", "+", "A+", "nul", "e\u0301", "\xe9", "\0\n", "é" * 300]


@given(st.text(max_size=8) | st.sampled_from([*ODD, "guessed", "reviewed", "__MACOSX", "(no labels)", "unlabeled"]))
@example("x" * 199 + "/")
def test_any_class_name_comes_back_exactly(tmp_path_factory, name):
    root = tmp_path_factory.mktemp("names")
    path = capture(root, name, model=name or "m")
    assert len(path.relative_to(root).parts) == 4
    with pytest.raises(UnlabelledError, match="1 guesses"):
        read_dataset(root)
    confirm(path)
    assert labels_in(root) == {path.name: (name,)}


def test_the_odd_names_share_no_folder_and_survive_as_tags(tmp_path):
    paths = {confirm(capture(tmp_path, name, "z", shade=shade)).name: name for shade, name in enumerate(ODD)}
    paths_labels = {path: tuple(sorted([name, "z"])) for path, name in paths.items()}
    assert labels_in(tmp_path) == paths_labels


def test_a_multi_label_image_is_confirmed_in_one_move(tmp_path):
    both, none = confirm(capture(tmp_path, "sea", "sunset")), confirm(capture(tmp_path, shade=1))
    assert both.parent.name == "sea + sunset"
    assert labels_in(tmp_path) == {both.name: ("sea", "sunset"), none.name: ()}


def test_a_copy_counts_once_and_two_classes_for_one_image_are_refused(tmp_path, capsys):
    guess = capture(tmp_path, "cat")
    shutil.copy(guess, tmp_path / "m/reviewed/cat")
    assert (labels_in(tmp_path), capsys.readouterr().err) == ({guess.name: ("cat",)}, "")
    move(guess, tmp_path / "m/reviewed/dog")
    with pytest.raises(DataError, match="one image in different classes"):
        read_dataset(tmp_path)
    assert labels_in(tmp_path, multi_label=True) == {guess.name: ("cat", "dog")}


def test_the_captures_of_several_models_are_not_mixed(tmp_path):
    pet, part = confirm(capture(tmp_path, "cat", model="pets")), capture(tmp_path, "bolt", shade=1, model="parts")
    assert list(labels_in(tmp_path)) == [pet.name]
    confirm(part)
    with pytest.raises(DataError, match=r"several models; give one of .*parts"):
        read_dataset(tmp_path)
    assert list(labels_in(tmp_path / "parts")) == [part.name]
