import pytest

from convserve.datasets import read_dataset
from convserve.errors import DataError

CLEAN = "path,label\nimg/1.jpg,café\nimg/2 a.jpg,tea room\nimg/3.JPG,café\n"
EXPECTED = [("img/1.jpg", "café"), ("img/2 a.jpg", "tea room"), ("img/3.JPG", "café")]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "img").mkdir()
    for path, _ in EXPECTED:
        (tmp_path / path).touch()

    def splits(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return {
            split: [(sample.path.relative_to(tmp_path).as_posix(), sample.name) for sample in samples]
            for split, samples in read_dataset(tmp_path / "labels.csv").splits.items()
        }

    return splits


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", [",", ";", "\t", " , "])
def test_encodings_and_separators(read, encoding, separator):
    assert read(CLEAN.replace(",", separator).replace("\n", "\r\n"), encoding) == {"all": EXPECTED}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.partition("\n")[2],
        "sep=,\nOur images, March\n\n" + CLEAN + ",\n\nTotal,3\n",
        CLEAN.replace("\n", ",,\r"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("JPG,café", "JPG,Café "),
        CLEAN + CLEAN,
        CLEAN.replace("\n", ",True\n").replace("label,True", "label,valid"),
        "Datei;Art\nimg/3.JPG;café\nimg/2 a.jpg;tea room\nimg/1.jpg;café",
        ',Class Name,Remark,File\n0,café,"a, b\nc",img/1.jpg\n1,"tea room",,"img/2 a.jpg"\n2,café,,img/3.JPG\n',
        "1,img/1.jpg,café\n2,img/2 a.jpg,tea room\n3,img/3.JPG,café\n",
    ],
)
def test_a_table_as_people_keep_it_reads_like_a_clean_one(read, text):
    assert read(text) == {"all": EXPECTED}


def test_other_scripts_are_read_from_unicode_and_never_garbled(read):
    assert read("img/1.jpg,钵噶凰镑") == {"all": [("img/1.jpg", "钵噶凰镑")]}
    for name, encoding in (("кошка", "cp1251"), ("café", "cp1252")):
        with pytest.raises(DataError, match=r"line 2 .* not UTF-8.*CSV UTF-8"):
            read(f"path,label\nimg/1.jpg,{name}", encoding)


@pytest.mark.parametrize(
    ("heading", "marks", "held"),
    [
        ("is_valid", ("False", "False", "True"), "val"),
        ("Is Test", ("0", "", "1"), "test"),
        ("validation", ("no", "no", "yes"), "val"),
        ("holdout", ("False", "False", "True"), "test"),
        ("is_training_image", ("1", "1", "0"), "test"),
        ("is_train,is_val", ("TRUE,FALSE", "TRUE,FALSE", "FALSE,TRUE"), "val"),
    ],
)
@pytest.mark.parametrize("labels", ["label", "kind"])
def test_a_column_of_yes_and_no_marks_a_split(read, heading, marks, held, labels):
    rows = [f"{path},{name},{mark}" for (path, name), mark in zip(EXPECTED, marks, strict=True)]
    assert read("\n".join([f"name,{labels},{heading}", *rows])) == {"train": EXPECTED[:2], held: EXPECTED[2:]}


def test_a_split_column(read):
    text = "img/1.jpg,Training,a\nimg/2 a.jpg,train,A\nimg/3.JPG,valid,a\n"
    assert read(text) == {"train": [("img/1.jpg", "a"), ("img/2 a.jpg", "A")], "val": [("img/3.JPG", "a")]}


def test_bare_names_are_found_in_the_folder_named_after_the_table(read, tmp_path):
    (tmp_path / "img").rename(tmp_path / "labels")
    assert read("1.jpg,train\n3.JPG,bus\n") == {"all": [("labels/1.jpg", "train"), ("labels/3.JPG", "bus")]}


def test_rows_without_a_label_are_named(read, capsys):
    assert read(CLEAN + "img/4.jpg,\nimg/5.jpg,#N/A\n") == {"all": EXPECTED}
    assert [line.split()[3] for line in capsys.readouterr().err.splitlines()] == ["5", "6"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column of image files"),
        (CLEAN + "img/1.jpg,bar\n", "'café' on line 2 and 'bar' on line 5"),
        ("img/1.jpg,cat,indoors\nimg/3.JPG,cat,indoors\n", "head the labels' column 'label'"),
        ("path,label,split\nimg/1.jpg,a,train\nimg/3.JPG,a,tset\n", "line 3 .* no split"),
        ("path,label,is_valid\nimg/1.jpg,a,False\nimg/3.JPG,a,WAHR\n", "line 3 .* no split"),
        ("path,label,partition\nimg/1.jpg,a,0\nimg/3.JPG,a,2\n", "line 2 .* no split"),
        ("path,label,split\nimg/1.jpg,a,tr\nimg/3.JPG,a,te\n", "line 2 .* no split"),
        ("path,label,valid\nimg/1.jpg,a,True\nimg/3.JPG,a,False\n", "head it is_valid"),
        (CLEAN.replace("img/", "img/old"), "img/old1.jpg, which is not there"),
        (CLEAN.replace(",tea", ',"tea'), "quote that is left open"),
    ],
)
def test_a_table_that_is_unclear_names_the_cause(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)
