import os

import pytest

from convserve.datasets import UnlabelledError, image_files, read_dataset
from convserve.errors import DataError


@pytest.fixture
def read(tmp_path):
    def splits(images, tables, data="", **options):
        for name, text in (dict.fromkeys(images.split(","), "") | tables).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, "utf-8")
        return {
            split: {sample.path.relative_to(tmp_path).as_posix(): sample.name for sample in samples}
            for split, samples in read_dataset(tmp_path / data, **options).splits.items()
        }

    return splits


def table(*cells, heading="image,label"):
    return {"labels.csv": "\n".join([heading, *(f"{cell},{name}" for cell, name in zip(cells, "ab", strict=True))])}


@pytest.mark.parametrize("data", ["", "labels.csv"])
@pytest.mark.parametrize(
    ("cells", "images"),
    [
        (("0a1", "0b2"), "train/0a1.jpg,train/0b2.png"),
        (("1", "2"), "train/1.png,train/2.png,test/1.png,test/2.png"),
        (("1", "20"), "any name/0001.jpg,any name/0020.jpg"),
        (("1.2.840", "1.2.841"), "scans/1.2.840.png,scans/1.2.841.png"),
        (("1.jpg", "2.jpg"), "images_part_1/images/1.jpg,images_part_2/images/2.jpg"),
        (("1.jpg", "2.jpg"), "2024-05/1.jpg,2024-05/2.jpg,2024-06/3.jpg"),
        (("a/1", "b/1"), "images/a/1.jpg,images/b/1.jpg"),
        (("1.jpg", "1.jpg"), "raw/a/1.jpg,raw/b/1.jpg"),
        ((r"C:\Users\Jo\a\1.JPG", r"C:\Users\Jo\b\1.JPG"), "a/1.jpg,b/1.jpg"),
        (("/Users/jo/cafe\u0301.jpg", "../input/set/2.jpg"), "new/café.jpg,new/2.jpg"),
        (("/data/upload/3/8f3a2b1c-my_cat.jpg", "/data/upload/3/00c0ffee-2.jpg"), "up/my cat.jpg,up/00c0ffee-2.jpg"),
        (("/data/local-files/?d=x/my%20cat.jpg", "/data/local-files/?d=y%5C2.jpg"), "all/my cat.jpg,all/2.jpg"),
        (("s3://bucket/1.jpg", f"https://example.com/2.jpg?signature={'0' * 300}"), "got/1.jpg,got/2.jpg"),
    ],
)
def test_images_are_found_by_id_name_or_ending(read, cells, images, data):
    found = read(images, table(*cells), data)
    assert found == {"all": dict(zip(images.split(","), "ab", strict=False))}


def test_a_table_in_a_folder_of_its_own(read):
    tables = {"annotations/all.csv": "id,kind\n7,a\n8,b"}
    assert (
        read("x/7.jpg,x/8.jpg", tables, "annotations/all.csv")
        == read("x/7.jpg", tables)
        == {"all": {"x/7.jpg": "a", "x/8.jpg": "b"}}
    )


def test_row_numbers_and_numbered_classes_are_not_taken_for_ids(read):
    text = ",label,id\n0,1,2\n1,2,0\n2,0,1"
    assert read("x/0.jpg,x/1.jpg,x/2.jpg", {"t.csv": text}, "t.csv")["all"] == {
        "x/2.jpg": "1",
        "x/0.jpg": "2",
        "x/1.jpg": "0",
    }


def test_label_studio_and_caffe_tables(read):
    rows = "".join(
        f"{n},1,{name},2024-01-01,{n},/data/upload/1/0000000{n}-{n}.jpg,2.5\n" for n, name in enumerate("aab")
    )
    tables = {"project-1.csv": "annotation_id,annotator,sentiment,created_at,id,image,lead_time\n" + rows}
    assert list(read("x/0.jpg,x/1.jpg,x/2.jpg", tables)["all"].values()) == ["a", "a", "b"]
    assert read("x/a b.jpg", {"list.txt": "x/a b.jpg 3\nx/1.jpg 0\n"}, "list.txt") == {
        "all": {"x/a b.jpg": "3", "x/1.jpg": "0"}
    }


@pytest.mark.parametrize(
    ("cells", "images"),
    [
        (("/old/x/1.jpg", "/old/x/2.jpg"), "x/1.jpg,y/2.jpg"),
        (("/old/x/2.jpg", "/old/y/2.jpg"), "x/2.jpg"),
        (("1.jpg", "2.jpg"), "train_images/1.jpg,test_images/1.jpg,test_images/2.jpg"),
        (("1.jpg", "2.jpg"), "images/1.jpg,masks/1.jpg,masks/2.jpg"),
    ],
)
def test_another_image_of_the_same_name_never_stands_in_for_a_missing_one(read, tmp_path, cells, images):
    for name in images.split(","):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "labels.csv").write_text(table(*cells)["labels.csv"])
    present = {
        sample.name: sample.path
        for sample in read_dataset(tmp_path / "labels.csv").scoring_samples
        if sample.path.exists()
    }
    assert present == {"a": tmp_path / images.split(",")[0]}


@pytest.mark.parametrize(
    ("cells", "images", "message"),
    [
        (("1.jpg", "2.jpg"), "x/1.jpg,y/1.jpg,y/2.jpg", r"1.jpg could be .*x.1.jpg or .*y.1.jpg; write each path"),
        (("1", "2"), "x/1.jpg,x/1.png,x/2.jpg", r"1 could be .*1.jpg or .*1.png"),
        (("/p/1.jpg", "/q/1.jpg"), "x/1.jpg", "could be /p/1.jpg or /q/1.jpg"),
        (("1", "2"), "train.zip", "unpack train.zip there"),
    ],
)
def test_an_ending_that_is_not_unique_is_an_error(read, cells, images, message):
    with pytest.raises(DataError, match=message):
        read(images, table(*cells), "labels.csv")


def test_a_kaggle_competition_as_it_unpacks(read):
    tables = {
        "train.csv": "id,sex,target\n1,f,a\n2,f,b",
        "test.csv": "id,sex\n1,m",
        "sample_submission.csv": "id,target\n1,a",
    }
    found = read("train_images/1.jpg,train_images/2.jpg,test_images/1.jpg", tables)
    assert found == {"train": {"train_images/1.jpg": "a", "train_images/2.jpg": "b"}}
    assert read("test_images/1.jpg", {"test.csv": "id,target\n1,b"})["test"] == {"test_images/1.jpg": "b"}


def test_a_competition_whose_test_images_were_not_downloaded(read):
    tables = {"train.csv": "image,label\n1.jpg,a", "test.csv": "image\n9.jpg"}
    assert read("train/1.jpg", tables) == {"train": {"train/1.jpg": "a"}}


def test_class_folders_may_lie_deeper_beside_a_split_with_a_table(read):
    found = read("train/training/a/1.jpg,train/training/b/1.jpg,val/2.jpg", {"val.csv": "2.jpg,a"})
    assert found["train"] == {"train/training/a/1.jpg": "a", "train/training/b/1.jpg": "b"}


def test_the_tables_of_a_roboflow_export_are_judged_together(read):
    images, heading = "v1/train/1.jpg,v1/train/2.jpg,v1/valid/1.jpg", "filename, cat, dog\n"
    tables = {
        "v1/train/_classes.csv": heading + "1.jpg, 1, 0\n2.jpg, 0, 1",
        "v1/valid/_classes.csv": heading + "1.jpg, 0, 1",
    }
    tables["v1/README.roboflow.txt"] = "exported"
    assert read(images, tables) == {
        "train": {"v1/train/1.jpg": "cat", "v1/train/2.jpg": "dog"},
        "val": {"v1/valid/1.jpg": "dog"},
    }
    tables["v1/train/_classes.csv"] += "\n3.jpg, 1, 1"
    tables["v1/valid/_classes.csv"] = heading + "1.jpg, 0, 0\n2.jpg, 1, 0"
    assert read(images, tables)["val"] == {"v1/valid/1.jpg": "", "v1/valid/2.jpg": "cat"}


def test_tiny_imagenet_as_it_unpacks(read, capsys):
    images = "t/train/n1/images/1.JPEG,t/train/n2/images/2.JPEG,t/val/images/val_0.JPEG,t/test/images/test_0.JPEG"
    tables = {"t/val/val_annotations.txt": "val_0.JPEG\tn2\t0\t32\t44\t62\n", "t/words.txt": "n1\tcat\nn2\tdog"}
    tables["t/train/n1/n1_boxes.txt"] = "1.JPEG\t0\t10\t63\t58\n"
    train = {"t/train/n1/images/1.JPEG": "n1", "t/train/n2/images/2.JPEG": "n2"}
    assert read(images, tables) == {"train": train, "val": {"t/val/images/val_0.JPEG": "n2"}}
    assert "test: its images have no labels" in capsys.readouterr().err


@pytest.mark.parametrize("unlabelled", ["test/images", "test/test", "train/no_label", "train/Unlabeled"])
def test_folders_of_unlabelled_images_are_no_classes(read, unlabelled):
    found = read(f"train/a/1.jpg,train/b/1.jpg,{unlabelled}/1.jpg", {})
    assert found == {"train": {"train/a/1.jpg": "a", "train/b/1.jpg": "b"}}


@pytest.mark.parametrize("name", ["credits.csv", "labels.csv"])
def test_class_folders_stay_the_labels_beside_a_table(read, name):
    assert read("x/1.jpg,y/2.jpg", {name: "path,by\nx/1.jpg,Jo\ny/2.jpg,Jo"}) == {
        "all": {"x/1.jpg": "x", "y/2.jpg": "y"}
    }


def test_a_table_without_labels_is_not_taken_for_a_folder_of_unlabelled_images(read):
    with pytest.raises(DataError, match="nothing beside the path") as raised:
        read("1.jpg", {"a.csv": "1.jpg"}, "a.csv")
    assert not isinstance(raised.value, UnlabelledError)


def test_two_tables_that_could_both_hold_the_labels(read):
    with pytest.raises(UnlabelledError, match=r"new.csv and .*old.csv could both hold the labels"):
        read("1.jpg", {"old.csv": "1.jpg,a", "new.csv": "1.jpg,b"})


@pytest.mark.parametrize(("name", "step"), [("a.xlsx", "save it as"), ("a.json", "as CSV"), ("a.7z", "unpack it")])
def test_a_file_that_is_no_table_is_called_what_it_is(read, name, step):
    with pytest.raises(DataError, match=step):
        read(name, {}, name)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Windows has no FIFOs")
def test_a_fifo_is_skipped(read, tmp_path):
    (tmp_path / "x").mkdir()
    for name in ("x/pipe", "x/2.jpg", "pipe.csv"):
        os.mkfifo(tmp_path / name)
    assert read("x/1.jpg,y/1.jpg", {}) == {"all": {"x/1.jpg": "x", "y/1.jpg": "y"}}
    assert len(list(image_files(tmp_path))) == 2
    assert read("x/1.jpg", table("x/1.jpg", "x/2.jpg"), "labels.csv") == {"all": {"x/1.jpg": "a"}}
