import numpy as np
import pytest

from convserve.datasets import class_indices, known_samples, label_names, missing_classes, read_dataset, truth_matrix
from convserve.errors import DataError
from convserve.model.card import ModelCard, ResizeRule

TAGS = [("cat", "indoor"), ("cat", "outdoor"), ("dog",), ("dog", "indoor"), (), ("cat", "dog", "outdoor")]
NAMES = ("cat", "dog", "indoor", "outdoor")


@pytest.fixture
def read(tmp_path):
    def dataset(heading, cells, **options):
        rows = cells.items() if isinstance(cells, dict) else enumerate(cells)
        lines = [
            f"{number}.jpg,{cell}" for number, each in rows for cell in ([each] if isinstance(each, str) else each)
        ]
        for line in lines:
            (tmp_path / line.partition(",")[0]).touch()
        (tmp_path / "labels.csv").write_text("\n".join([f"path,{heading}", *lines]))
        return read_dataset(tmp_path / "labels.csv", **options)

    return dataset


def tags(dataset):
    return [sample.tags for sample in dataset.scoring_samples]


def names(dataset):
    assert not dataset.multi_label
    return [sample.name for sample in dataset.scoring_samples]


def marks(yes="1", no="0"):
    return [",".join(yes if name in each else no for name in NAMES) for each in TAGS]


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


def card(*labels):
    return ModelCard(labels=list(labels), resize=ResizeRule(height=8, width=8))


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("TRUE", "FALSE"), ("1.00e+00", "0.0"), ("x", ""), ("1", "-1")])
def test_a_column_for_each_label(read, yes, no):
    assert tags(read(",".join(NAMES), marks(yes, no))) == TAGS


@pytest.mark.parametrize(
    "write",
    [
        *(separator.join for separator in (" ", ",", ", ", ";", "|", " / ", "+", "\n")),
        lambda each: str(list(each)),
        lambda each: str(np.array(each)),
        lambda each: str({"choices": list(each)}).replace("'", '"') if len(each) > 1 else "".join(each),
    ],
)
def test_a_column_of_tags(read, write):
    assert tags(read("tags", [quoted(write(each)) for each in TAGS])) == TAGS


def test_a_row_for_each_tag_keeps_the_spaces_in_names(read):
    rows = [["sea lion", "sea"], ["sea", "lion"], ["sea lion", "rock"], "lion", ""]
    assert tags(read("label", rows)) == [("sea", "sea lion"), ("lion", "sea"), ("rock", "sea lion"), ("lion",), ()]


def test_a_row_that_denies_a_label_does_not_give_it(read):
    rows = [["cat,1", "dog,1"], ["cat,0", "dog,1"], ["cat,0"]]
    assert tags(read("LabelName,Confidence", rows, multi_label=True)) == [("cat", "dog"), ("dog",), ()]


def test_annotators_who_differ_do_not_make_data_multi_label(read):
    with pytest.raises(DataError, match="'cat' on line 2 and 'dog' on line 3; keep one, or add --multi-label"):
        read("choice,annotator", [["cat,1", "dog,2"]] * 4)


def test_one_stray_line_break_changes_no_other_row(read):
    cells = [quoted(" ".join(each)) for each in TAGS]
    assert tags(read("tags", [*cells, '"cat\nindoor"'])) == [*TAGS, ("cat", "indoor")]
    with pytest.raises(DataError, match="could be one class or 2 tags"):
        read("label", ["cat", "dog", '"cat\nunsure"'])


def test_remarks_are_no_labels(read):
    assert tags(read("cat,dog,Remarks", ["1,1,ok", "0,1,ok"])) == [("cat", "dog"), ("dog",)]
    assert names(read("sex,breed", ["f,pug", "f,pug", "m,collie"])) == ["pug", "pug", "collie"]


def test_tags_may_have_spaces(read):
    assert tags(read("labels", ["sea lion|rock", "sea lion", "Rock"])) == [
        ("rock", "sea lion"),
        ("sea lion",),
        ("rock",),
    ]
    assert tags(read("label", ["sea lion", "", "cat"], multi_label=True)) == [("sea lion",), (), ("cat",)]


@pytest.mark.parametrize(
    ("heading", "classes"),
    [
        ("label", ["sea lion", "sea turtle", "lion"]),
        ("class", ["red fox", "red panda", "giant panda", "arctic fox"]),
        ("labels", ["golden retriever", "labrador retriever", "german shepherd"]),
        ("label", ["fresh apple", "rotten apple", "fresh pear", "rotten pear"]),
        ("label", ["hot dog", "not hot dog"]),
        ("label", ["tench, Tinca tinca", "goldfish, Carassius auratus"]),
        ("label", ["T-shirt/top", "Ankle boot", "Shirt", "A+", "(none)"]),
    ],
)
def test_class_names_with_spaces_and_punctuation_stay_whole(read, heading, classes):
    assert names(read(heading, list(map(quoted, classes)))) == classes


def test_cells_that_could_be_names_or_tags_need_the_option(read):
    cells = ["red apple", "green apple", "red pepper", "green pepper", "pepper"]
    with pytest.raises(DataError, match=r"'green apple' .* add --multi-label for tags, or --single-label"):
        read("label", cells)
    assert names(read("label", cells, multi_label=False)) == cells
    assert tags(read("label", cells, multi_label=True))[0] == ("apple", "red")
    assert tags(read("label", cells, classes=cells, multi_label=True))[0] == ("red apple",)


@pytest.mark.parametrize("classes", [NAMES[:2], ("valid", "invalid"), ("bus", "car", "train"), ("target", "a", "b")])
def test_one_hot_columns_are_single_labels(read, classes):
    rows = [", ".join(map(str, row)) for row in np.eye(len(classes), dtype=int)]
    assert names(read(", ".join(classes), rows)) == list(classes)


def test_rows_with_no_mark_among_one_hot_rows_need_the_option(read):
    rows = ["1,0", "0,1", "0,0"]
    with pytest.raises(DataError, match=r"line 4 .* --multi-label .* --single-label"):
        read("cat,dog", rows)
    assert names(read("cat,dog", rows, multi_label=False)) == ["cat", "dog"]
    assert tags(read("cat,dog", rows, multi_label=True)) == [("cat",), ("dog",), ()]


def test_an_image_that_nobody_has_labelled_is_not_one_without_tags(read):
    assert tags(read("cat,dog,Unlabeled", ["1,1,0", "0,0,1", ",,", "0,0,0"])) == [("cat", "dog"), ()]


def test_splits_and_groups_are_no_labels(read):
    dataset = read("bus,car,train,group,split", ["1,1,0,0,train", "0,0,1,1,test", "0,1,1,,test"])
    assert [(sample.tags, sample.group) for sample in dataset.splits["test"]] == [
        (("train",), "1"),
        (("car", "train"), None),
    ]
    assert tags(read("cat,dog,is_valid", ["1,1,0", "0,1,1"])) == [("dog",)]


def test_a_group_column(read):
    assert [each.group for each in read("kind,Group", ["a,7", "a,7", "b,8"]).scoring_samples] == ["7", "7", "8"]
    assert [(each.name, each.group) for each in read("group", ["a", "b"]).scoring_samples] == [("a", None), ("b", None)]


@pytest.mark.parametrize(
    ("heading", "rows", "options", "message"),
    [
        ("cat,dog", ["1,1"] * 10 + ["1,2"], {}, "line 12 .* '2' under 'dog'; write 0 or 1"),
        ("cat,dog,owl", ["1,1,0", "0,1,NaN", "1,0,1"], {}, "line 3 .* 'NaN' under 'owl'; write 0 or 1"),
        ("cat,dog,owl", ["1,1,#N/A", "0,1,NA", "1,0,1"], {"multi_label": True}, "line 2 .* '#N/A' under 'owl'"),
        ("cat,dog", ["1,0", "1,1"], {"multi_label": False}, "'cat' on line 3 and 'dog' on line 3.*--multi-label"),
        ("label,group", [",1", ",2"], {}, "'label' .* is empty"),
        ("annotator,id", ["1,1", "1,2"], {}, "nothing beside the path"),
        ("breed,blurry,dark", ["pug,1,1", "pug,0,0"], {}, "under 'breed', or be 'blurry', 'dark'.*--multi-label"),
    ],
)
def test_marks_that_do_not_fit_name_the_cause(read, heading, rows, options, message):
    with pytest.raises(DataError, match=message):
        read(heading, rows, **options)


def test_an_image_in_two_class_folders_has_both_labels(tmp_path):
    for name, content in {"cat/cat_1.jpg": "one", "dog/dog_1.jpg": "one", "dog/dog_2.jpg": "two"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert tags(read_dataset(tmp_path, multi_label=True)) == [("cat", "dog"), ("dog",)]


def test_truths_follow_the_order_of_the_model(read):
    samples = read("tags", ["Cat|sea_lion", "", "fox|Cat"]).scoring_samples
    model = card("sea lion", "dog", "cat")
    assert label_names(samples) == ["Cat", "fox", "sea_lion"]
    assert missing_classes(samples, model) == {"fox": 1}
    assert truth_matrix(known_samples(samples, model), model).tolist() == [[1, 0, 1], [0, 0, 0], [0, 0, 1]]
    with pytest.raises(DataError, match="no class called 'fox'"):
        truth_matrix(samples, model)
    with pytest.raises(DataError, match="has 2 labels"):
        class_indices(samples, model)


def test_classes_that_the_model_lacks_are_counted(read):
    samples = read("label", ["Cat", "fox", "fox", "a", "A", "B"]).scoring_samples
    model = card("b", "a", "cat")
    assert missing_classes(samples, model) == {"fox": 2, "A": 1}
    assert class_indices(known_samples(samples, model), model) == [2, 1, 0]
    with pytest.raises(DataError, match="no class called 'A', 'B', 'Cat'"):
        known_samples(samples, card("x", "y"))


def test_the_exact_spelling_comes_first(read):
    assert class_indices(read("label", ["Jaguar"]).scoring_samples, card("jaguar", "Jaguar")) == [1]
    with pytest.raises(DataError, match="several classes called 'JAGUAR'"):
        class_indices(read("label", ["JAGUAR"]).scoring_samples, card("jaguar", "Jaguar"))
