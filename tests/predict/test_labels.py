import json
from pathlib import Path

import paddleclas
import pytest
from paddleclas.deploy.python.postprocess import parse_class_id_map
from samples import small

import paddle_fused_vit as pfv
from paddle_fused_vit.sources.labels import for_classes, read_labels

NAMES = ("tench, Tinca tinca", "7 up", "café")


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", name="labels.txt"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_labels(tmp_path / name)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "text",
    [
        "0 tench, Tinca tinca\n1 7 up\n2 café",
        "tench, Tinca tinca\r\n7 up \r\ncafé\r\n\r\n",
        '"tench, Tinca tinca"\r\n7 up\r\ncafé\r\n',
        '2,café\r\n0,"tench, Tinca tinca"\r\n1,7 up\r\n,\r\n',
        '"0 tench, Tinca tinca"\r1\t7 up\r2;café\r',
    ],
)
def test_files_as_people_save_them(read, text, encoding):
    assert read(text, encoding) == NAMES


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("0 猫\n1 金鱼", "gbk"),
        ("кот\nпёс", "cp1251"),
        ("café\ntea", "cp1252"),
        ("a\nb", "utf-16"),
        ("a\nb", "utf-16-le"),
    ],
)
def test_only_utf_8_is_read(read, text, encoding):
    assert read(text) == tuple(line.lstrip("01 ") for line in text.splitlines())
    with pytest.raises(ValueError, match="labels.txt is not UTF-8 text. Save it as UTF-8"):
        read(text, encoding)


def test_every_list_that_paddleclas_ships():
    paths = sorted(Path(paddleclas.__file__).parent.glob("ppcls/utils/**/*label_list.txt"))
    read = {path.name: read_labels(path) for path in paths}
    assert read["image_orientation_label_list.txt"] == ("0°", "90°", "180°", "270°")
    for path in paths:
        if theirs := parse_class_id_map(path, " "):
            assert read[path.name] == tuple(theirs[index].strip() for index in range(len(theirs))), path


def test_a_number_that_could_be_an_index_or_a_name(read):
    assert read("0 stars\n1 star\n2 stars") == ("stars", "star", "stars")
    assert read("0 0 stars\n1 1 star") == read("- 0 stars\n- 1 star", name="a.yaml") == ("0 stars", "1 star")
    with pytest.raises(ValueError, match="a label for class 2, but .* put the class's index before it"):
        for_classes(read("1 star\n2 stars"), 2)
    for text in ("0 a\n2 b\n", "0 a\n1 \n2 b"):
        assert for_classes(read(text), 3) == ("a", "1", "b")
    for names in (
        ["none", "1 star", "2 stars"],
        ["90", "0", "180"],
        ["[0-10]", "[10-20]"],
        ["Fault: dent", "Fault: rust"],
    ):
        assert read("\n".join(names)) == tuple(names)
    with pytest.raises(ValueError, match="start with a class's index, but 'n/a,b' does not"):
        read("0,a\nn/a,b\n2,c")
    with pytest.raises(ValueError, match="start with the same index"):
        read("0 a\n1 b\n1 c")


@pytest.mark.parametrize("text", ['[{"id": 0},\n{"id": 1}]', "cat: 0\ndog: 1", "names: [cat, dog]\nnc: 2"])
def test_other_structures_in_a_text_file(read, text):
    with pytest.raises(ValueError, match="looks like JSON or YAML"):
        read(text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(NAMES)),
        ("a.JSON", json.dumps({"2": NAMES[2], "0": NAMES[0], "1": NAMES[1]}, indent=1)),
        ("config.json", json.dumps({"model_type": "vit", "id2label": dict(enumerate(NAMES))})),
        ("a.yaml", "".join(f"- {name}\n" for name in NAMES)),
        ("a.yml", "names:\n" + "".join(f"  {index}: {name}\n" for index, name in enumerate(NAMES))),
    ],
    ids=range(5),
)
def test_json_and_yaml_never_become_names(read, name, text):
    if text.startswith("names:"):
        with pytest.raises(ValueError, match="must map class indices to names, but has the key 'names'"):
            read(text, name=name)
    else:
        assert for_classes(read(text, name=name), 3) == NAMES
    with pytest.raises(ValueError, match="looks like JSON or YAML"):
        read(text)


def test_a_dict_with_gaps_shifts_no_name():
    assert pfv.Predictor(small(), labels={"9": "last", 2: "third"}).labels == (*"01", "third", *"345678", "last")
    with pytest.raises(ValueError, match="a label for class 10, but the model has 10 classes, from 0"):
        pfv.Predictor(small(), labels=dict(enumerate("abcdefghij", 1)))
    with pytest.raises(ValueError, match="must map class indices to names, but has the key 'cat'"):
        pfv.Predictor(small(), labels={"cat": 0})
