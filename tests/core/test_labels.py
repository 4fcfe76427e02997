import json

import pytest

from convserve.errors import DataError
from convserve.model.labels import read_labels

NAMES = ["crème brûlée", "dog", "sea lion"]
FOLDERS = sorted(map(str, range(12)))  # 0, 1, 10, 11, 2, as training numbers them


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_labels(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.txt", "crème brûlée\ndog\nsea lion"),
        ("l.txt", "# classes\r\n crème brûlée \r\n\r\ndog\r\nsea lion\r\n\r\n"),
        ("l.txt", "crème brûlée\rdog\rsea lion\r"),
        ("l.txt", "crème brûlée, dog, sea lion\n"),
        ("l.txt", "0 crème brûlée\n1 dog\n2 sea lion\n"),
        ("l.txt", "2: sea lion\n0: crème brûlée\n1: dog\n"),
        ("l.txt", "0\tcrème brûlée\n1\tdog\n2\tsea lion\n"),
        ("l.txt", "{0: 'crème brûlée',\n 1: 'dog',\n 2: 'sea lion'}"),
        ("l.json", '["cr\\u00e8me brûlée", "dog", "sea lion"]'),
        ("l.json", '["crème brûlée", "dog", "sea lion",]'),
        ("l.json", '{"2": "sea lion", "0": "crème brûlée", "1": "dog"}'),
        ("l.json", '// from training\n["crème\xa0brûlée", "dog", "sea lion"]'),
        ("l.json", '{"dog": 1, "sea lion": 2, "crème brûlée": 0}'),
        ("l.json", '{"size": 8, "id2label": {"0": "crème brûlée", "1": "dog", "2": "sea lion"}}'),
        ("l.json", '{"dog": "1", "sea lion": "2", "crème brûlée": "0"}'),
        ("l.json", '{"classes": ["crème brûlée", "dog", "sea lion"]}'),
        ("l.json", '[{"id": 1, "name": "dog"}, {"id": 0, "name": "crème brûlée"}, {"id": 2, "name": "sea lion"}]'),
        ("l.csv", "crème brûlée\ndog\nsea lion\n"),
        ("l.csv", 'Label\n"crème brûlée"\n"dog"\n"sea lion"\n'),
        ("l.csv", "1,dog\n0,crème brûlée\n2,sea lion\n"),
        ("l.csv", "dog,1\ncrème brûlée,0\nsea lion,2\n"),
        ("l.csv", "Nr;Tier\n1;crème brûlée\n2;dog\n3;sea lion\n;\n"),
        ("l.csv", "sep=;\nOur classes;;\n\nClass ID;Class Name;note\n2;sea lion;wet\n0;crème brûlée;\n1;dog;a, b\n"),
        ("l.csv", ",label,name\n0,2,sea lion\n1,0,crème brûlée\n2,1,dog\n"),
        ("l.csv", ",0\n0,crème brûlée\n1,dog\n2,sea lion\n"),
        ("l.csv", "name,images\ncrème brûlée,120\ndog,80\nsea lion,95\n"),
    ],
)
def test_every_form_gives_the_same_names(tmp_path, name, text):
    assert read(tmp_path, name, text) == (NAMES, None)


@pytest.mark.parametrize(
    "names", [("5", "10", "020"), ("1", "2", "3"), ("0", "1", "2"), ("0", "1", "10"), ("0.5", "-1", "2")]
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.txt", "A\nB\nC\n"),
        ("l.txt", "A,B,C"),
        ("l.txt", "0 A\n1 B\n2 C\n"),
        ("l.txt", "2: C\n0: A\n1: B\n"),
        ("l.txt", "{0: 'A', 1: 'B', 2: 'C'}"),
        ("l.json", '{"1": "B", "0": "A", "2": "C"}'),
        ("l.json", '{"B": 1, "A": 0, "C": 2}'),
        ("l.json", '{"label2id": {"B": "1", "A": "0", "C": "2"}}'),
        ("l.json", '[{"id": 1, "name": "B"}, {"id": 0, "name": "A"}, {"id": 2, "name": "C"}]'),
        ("l.csv", "label\nA\nB\nC\n"),
        ("l.csv", "0,A\n1,B\n2,C\n"),
        ("l.csv", "B;1\nA;0\nC;2\n"),
        ("l.csv", ",0\n0,A\n1,B\n2,C\n"),
        ("l.csv", "nr,coin\n0,A\n1,B\n2,C\n"),
        ("l.csv", "label,name\n1,B\n0,A\n2,C\n"),
        ("l.csv", "id,name,note\n1,B,rare\n0,A,new\n2,C,old\n"),
    ],
)
def test_names_may_be_numbers(tmp_path, name, text, names):
    assert read(tmp_path, name, text.translate(dict(zip(b"ABC", names, strict=True)))).names == list(names)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ('{"0": 30, "1": 50, "2": 80}', ["30", "50", "80"]),
        ("{0: 1, 1: 2, 2: 3}", ["1", "2", "3"]),
        ("[30, 50, 80]", ["30", "50", "80"]),
        (json.dumps({name: at for at, name in enumerate(FOLDERS)}), FOLDERS),
        ("".join(f"{at} {name}\n" for at, name in enumerate(FOLDERS)), FOLDERS),
        ("".join(f"{name},{at}\n" for at, name in enumerate(FOLDERS)), FOLDERS),
    ],
)
def test_which_of_two_numbers_is_the_name(tmp_path, text, names):
    assert read(tmp_path, "l.txt", text).names == names


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(tmp_path, encoding):
    assert read(tmp_path, "l.txt", "\r\n".join(NAMES).encode(encoding)).names == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["2", "0", "1"],
        ["1 euro", "2 euro"],
        ["0 stars", "1 star", "2 stars"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["crane", "crane", "no"],
        ["Boeing 737, 800", "glider", "kite"],
        ["name", "address"],
        ["[other]", "cat"],
        ['12" record', '"quoted'],
    ],
)
def test_lines_stay_as_they_are(tmp_path, names):
    assert read(tmp_path, "l.txt", "\n".join(names)).names == names


@pytest.mark.parametrize(
    "text",
    [
        "n01440764 tench, Tinca tinca\nn01443537 goldfish\n",
        '{"1": ["n01443537", "goldfish"], "0": ["n01440764", "tench, Tinca tinca"]}',
        '{"n01440764": "tench, Tinca tinca", "n01443537": "goldfish"}',
    ],
)
def test_wordnet_ids_are_kept_apart(tmp_path, text):
    assert read(tmp_path, "l.txt", text) == (["tench, Tinca tinca", "goldfish"], ["n01440764", "n01443537"])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("l.txt", " \n", "there are none"),
        ("l.csv", "id,name\n", "there are none"),
        ("l.csv", "id,name\n1,\n0,\n", "which column"),
        ("l.json", "cat\ndog", "not valid JSON"),
        ("l.json", "[]", "there are none"),
        ("l.txt", "café\nthé".encode("cp1252"), "not UTF-8"),
        ("l.json", '["cat", "dog"', "not valid JSON"),
        ("l.json", '["cat", null]', "entry 2 has no name"),
        ("l.json", '{"0": "cat", "2": "dog"}', "no class has the number 1"),
        ("l.json", '{"1": "a", "3": "c", "2": "b"}', "numbered from 1"),
        ("l.csv", "0,cat\n0,dog\n", "no class has the number 1"),
        ("l.txt", "7,30\n4,50\n", "which column"),
        ("l.csv", "id,name\n1,50\n0,30\nTotal,80\n", "'Total' stands in a column of class numbers"),
        ("l.csv", "0,cat,Katze\n1,dog,Hund\n", "which column"),
        ("l.csv", "id,name\n1,dog\n0,cat\ntwo,bird\n", "'two' stands in a column of class numbers"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(tmp_path, name, content, words):
    with pytest.raises(DataError, match=words):
        read(tmp_path, name, content)
