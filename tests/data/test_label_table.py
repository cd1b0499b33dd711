import pytest
from PIL import Image

from unmask.core.errors import DataError
from unmask.data.image_folder import read_image_folder

FILE_NAMES = ("007.png", "café.png", "b, c.png")
PLAIN = 'filename,label\n007.png,3\ncafé.png,0\n"b, c.png",12\n'
TABLES = {
    "plain": PLAIN.encode(),
    "excel_utf8": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "excel_windows": (
        "sep=;\r\nFile Name;Label;\r\n007.png;3,0;\r\ncafé.png;0,0;\r\nb, c.png;12,0;\r\n;;\r\n"
    ).encode("cp1252"),
    "unicode_text": "image\tclass\r\n007.png\t3\r\ncafé.png\t0\r\nb, c.png\t12\r\n".encode("utf-16"),
    "exponents": PLAIN.replace(",3", ",3E+00").replace(",12", ",1.200000e+01").encode(),
    "title_rows": f"Test set,\n,\n{PLAIN}".encode(),
    "no_header": PLAIN.partition("\n")[2].encode(),
    "other_language": PLAIN.replace("filename,label", "Datei,Klasse").encode(),
    "pandas_index": (
        ',label,path\n0,3.0,images\\007.png\n1,0.0,./images/café.png\n2,12.0,"images/b, c.png"\n'
    ).encode(),
    "ids_without_suffix": 'id, label\n7, 3\nCAFE\u0301, 0\n"b, c", 12\n'.encode(),
    "label_beside_target": 'filename,target,label\n007.png,1,3\ncafé.png,1,0\n"b, c.png",1,12\n'.encode(),
}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "images").mkdir()
    for value, name in enumerate(FILE_NAMES):
        Image.new("L", (2, 2), value).save(tmp_path / "images" / name)
    return tmp_path


def read_labels(path):
    """Return the labels in the order of `FILE_NAMES`."""
    images = read_image_folder(path).images
    return images.labels[images.to_array()[:, 0, 0, 0].argsort()].tolist()


@pytest.mark.parametrize("name", TABLES)
def test_read_image_folder_reads_a_table_as_spreadsheets_save_it(root, name):
    (root / "annotations.csv").write_bytes(TABLES[name])
    assert read_labels(root) == [3, 0, 12]
    assert read_labels(root / "annotations.csv") == [3, 0, 12]


def test_read_image_folder_maps_the_class_names_of_a_table(root):
    (root / "labels.csv").write_text(
        'file,class\n007.png,Dog \ncafé.png,dog\n"b, c.png",cat\n', encoding="utf-8"
    )
    assert read_labels(root) == [1, 1, 0]
    (root / "classes.txt").write_text("dog\nbird\ncat\n")
    assert read_labels(root) == [0, 0, 2]


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        *[(",0", f",{label}", "line 3: the label") for label in ("", "#N/A", "-1", "2.5", "1.000", "cat")],
        (",0", ",0,5", "line 3 has more than 2 columns"),
        ("café", "missing", "line 3: 'missing.png' is not an existing image"),
        ("café", "007", "lines 2 and 3"),
        ("filename,label", "filename,label,label", "2 columns named label"),
        (PLAIN, "a,b,c\n007.png,1,2\n", "Name them filename and label"),
        (PLAIN, "filename,label\n", "lists no images"),
    ],
)
def test_read_image_folder_names_the_invalid_line_of_a_table(root, old, new, expected_message):
    (root / "labels.csv").write_text(PLAIN.replace(old, new), encoding="utf-8")
    with pytest.raises(DataError, match=expected_message):
        read_image_folder(root)


def test_read_image_folder_prefers_the_directory_named_like_the_table(tmp_path):
    for value, split in enumerate(("train", "test")):
        (tmp_path / split).mkdir()
        Image.new("L", (2, 2), value).save(tmp_path / split / "1.png")
    for name in ("test.csv", "other.csv"):
        (tmp_path / name).write_text("id,label\n1,4\n")
    assert read_image_folder(tmp_path / "test.csv").images.to_array().min() == 1
    with pytest.raises(DataError, match="matches both"):
        read_image_folder(tmp_path / "other.csv")
