"""A label file gives each class its name, or is refused with the reason."""

from pathlib import Path

import pytest

THREE_NAMES = {
    "windows.txt": "\ufeffant\r\nbee\r\ncafé cat\r\n",
    "numbered.txt": "2  café cat\n0  ant\n1  bee",
    "from_one.txt": "1: ant\n2: bee\n3: café cat\n",
    "background.txt": "background\nant\nbee\ncafé cat\n\n",
    "unknown.txt": "???\nant\nbee\ncafé cat\n",
    "quoted.txt": "0: 'ant',\n1: 'bee',\n2: \"café cat\"\n",
    "index_last.txt": "bee,1\nant,0\ncafé cat,2\n",
    "comments.txt": "# Insects\nant\nbee  # stings\n#and one more\ncafé cat\n# The end\n",
    "last_comment.txt": "ant\nbee\ncafé cat\n# three classes\n",
    "names.yaml": "names:\n  0: ant\n  1: bee\n  2: café cat\n",
    "dict.txt": "{0: 'ant',\n 1: 'bee',\n 2: 'café cat'}\n",
    "list.py": "# By class.\nCLASSES = [\n    'ant',  # small\n    'bee',\n    'café cat',\n]\n",
    "header.csv": 'index,mid,display_name\n1,/m/b,bee\n0,/m/a,ant\n2,/m/c,"café cat"\n',
    "spreadsheet.csv": "Class Name;ID\r\nant;1\r\nbee;2\r\ncafé cat;3\r\n;\r\n",
    "in_order.tsv": "name\tcolour\nant\tred\nbee\tyellow\ncafé cat\tblack\n",
    "wrapped.csv": 'id,name\n0,ant\n1,bee\n2,"café\ncat"\n',
    "no_header.csv": '"0","ant"\n"1","bee"\n"2","café cat"\n',
    "config.json": '{"id2label": {"1": "bee", "0": "ant", "2": "café cat"}}',
    "keras.json": '{"0": ["n1", "ant"], "1": ["n2", "bee"], "2": ["n3", "café cat"]}',
    "indices.json": '{"bee": 1, "ant": 0, "café cat": 2}',
    "json.txt": '[\n  "ant",\n  "bee",\n  "café cat"\n]',
    "records.json": '{"categories": [{"id": 1, "name": "ant"}, {"id": 2, "name": "bee"}, '
    '{"id": 3, "name": "café cat"}]}',
}
REFUSED = [
    (b"ant\nbee\ncat\nthat is all\n", "has 4 labels, and no output is one score for each"),
    (b"background\nant\n", 'has 1 label after "background", and no output'),
    (b"Insects\n0: ant\n1: bee\n", 'numbers most of its lines, but not "Insects"'),
    (b"0: ant\n1: bee\n1: cat\n", 'names class 1 both "bee" and "cat"'),
    (b"id,name\n0,ant\n1,bee,wasp\n2,cat\n", 'has 2 columns, but not in "1,bee,wasp"'),
    (b"name,code\nant,2\nbee,1\ncat,0\n", 'has numbers under "code"'),
    (b"{0: 'ant', 1: 'bee', 2: exit()}", "is neither JSON nor a Python list or dict"),
    (b'["ant", "bee", null]', "has None where the name of a class should be"),
    (b'{"model_type": "vit"}', "is not a list of names"),
    (b'{"999999999": "ant"}', "has the class 999999999, which is out of range"),
    ("ant\nbee\ncafé\n".encode("cp1252"), "is not UTF-8 text, on line 3"),
    ("ant\nbee\ncat\n".encode("utf-16-le"), "is not UTF-8 text"),
    (b"\n\n", "has no labels"),
]
SCORES = "run", "echo.onnx", "x=[[0.25, 0, 0.5]]", "-b", "reference", "--labels"


@pytest.mark.parametrize("name", THREE_NAMES)
def test_each_class_gets_its_name(edgefuse, echo, name):
    echo(x="float[1,3]")
    Path(name).write_bytes(THREE_NAMES[name].encode())
    top = edgefuse.json(*SCORES, name)["results"][0]["outputs"][0]["top"]
    assert [(c["label"], c["score"]) for c in top] == [("café cat", 0.5), ("ant", 0.25), ("bee", 0)]


@pytest.mark.parametrize(("data", "cause"), REFUSED)
def test_a_file_that_leaves_doubt_is_refused(edgefuse, echo, data, cause):
    echo(x="float[1,3]")
    Path("labels.txt").write_bytes(data)
    assert f"labels.txt {cause}" in edgefuse.error(*SCORES, "labels.txt")


def numbered(names, first):
    return [f"{n} {name}" for n, name in enumerate(names, first) if name != "n/a"]


def used(names):
    return [name for name in names if name != "n/a"]


@pytest.fixture
def detection(edgefuse, models):
    """The command that looks for the cat, with COCO's list of 90 lines changed in some way."""

    def command(change):
        names = (models / "coco_labels.txt").read_text().splitlines()
        Path("labels.txt").write_text("\n".join(change(names)))
        files = models / "ssd_mobilenet_v1_uint8.tflite", models / "chelsea_cat.png"
        return "run", *files, "-b", "cpu", "--labels", "labels.txt"

    return command


@pytest.mark.parametrize(
    "change",
    [list, lambda x: ["???", *x], lambda x: numbered(x, 0), lambda x: numbered(x, 1)],
    ids=["plain", "background", "from 0", "from 1"],
)
def test_a_detector_names_the_cat(edgefuse, detection, change):
    assert edgefuse.json(*detection(change))["results"][0]["detections"][0]["label"] == "cat"


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (used, "80 labels"),
        (lambda x: numbered(used(x), 1), "80 labels"),
        (lambda x: ["???", *x[:-1]], '89 labels after "???"'),
        (lambda x: x[1:], "89 labels"),
    ],
)
def test_a_detector_refuses_labels_that_would_shift(edgefuse, detection, change, found):
    assert f"has {found}, and the model has 90 classes" in edgefuse.error(*detection(change))
