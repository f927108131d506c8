"""CSV tables, image lists and Parquet."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oodlake.errors import DatasetError, UnreadableImageError
from tests.data_manifests.builders import labels_of, opened, picture, pictures, read_all, write_tree

IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
BOTH = [picture(0), picture(1)]


@pytest.fixture
def listed(tmp_path):
    write_tree(tmp_path, pictures("a/x.png", "a/y 2.png"))
    return lambda name, text, **keys: opened(write_tree(tmp_path, {name: text}) / name, **keys)


@pytest.mark.parametrize(
    ("name", "text", "labels"),
    [
        ("t.csv", "path,label\na/x.png,cat\na/y 2.png,dog\n", ["cat", "dog"]),
        ("t.TSV", "Label\tPath\n-1\t.\\a\\x.png\n\t./a/y 2.png\n", [None, None]),
        ("t.csv", "path\na/x.png\na/y 2.png\n", [None, None]),
        ("t.txt", "a/x.png 10\na/y 2.png -1\n", [10, None]),
        ("t.txt", "\ufeffa/x.png\t1\r\n\r\n  a/y 2.png   2 \r\n", [1, 2]),
        ("t.txt", "a/x.png\na/y 2.png\n", [None, None]),
        ("t.txt", "a/x.png {'label': 3, 'of': 'b.png 1'}\na/y 2.png {'label': -1}\n", [3, None]),
        ("t.txt", "a/x.png big cat\na/y 2.png dog\n", ["big cat", "dog"]),
    ],
)
def test_paths_and_labels(listed, name, text, labels):
    images = listed(name, text)
    assert labels_of(images) == labels
    assert read_all(images) == BOTH


def test_roots_absolute_paths_and_named_columns(listed, tmp_path):
    text = f"file,kind\nx.png,cat\n{tmp_path}/a/y 2.png,dog\n"
    images = listed(
        "lists/t.csv", text, root=tmp_path / "a", image_column="file", label_column="kind"
    )
    assert (labels_of(images), read_all(images)) == (["cat", "dog"], BOTH)


def test_a_missing_file_is_an_unreadable_image(listed):
    fine, missing = read_all(listed("t.txt", "a/x.png 0\na/z.png 0\n"))
    assert fine == picture(0)
    assert isinstance(missing, UnreadableImageError)


def test_an_accent_matches_in_either_unicode_form(listed, tmp_path):
    write_tree(tmp_path, pictures("caf\u00e9.png", "the\u0301.png"))
    assert read_all(listed("t.txt", "cafe\u0301.png 0\nth\u00e9.png 1\nGone.png 1"))[:2] == BOTH


def test_several_lists_make_one_set(listed, tmp_path):
    write_tree(tmp_path, {"1.txt": "a/x.png 3\n", "2.txt": "a/y 2.png\n"})
    images = opened(tmp_path / "{1..2}.txt")
    assert (labels_of(images), read_all(images)) == ([3, None], BOTH)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "path,label\na/x.png,1\n./a/x.png,2\n", "'a/x.png' more than once"),
        ("t.csv", "path,label\na/x.png,1\n,2\n", "line 3: there is no path"),
        ("t.csv", "path,label\n", "holds no images"),
        ("t.csv", "path,class\na/x.png,1\n", "`label_column`"),
        ("t.txt", "x.png 1\n", "set `root`"),
        ("t.txt", "a/x.png {'label': __import__('os')}\n", "Write a class index"),
    ],
)
def test_bad_tables_are_refused(listed, name, text, message):
    with pytest.raises(DatasetError, match=message):
        listed(name, text)


def write_hub(file, cells, labels, names=None, columns=("image", "label"), **options):
    table = pa.table([pa.array(cells, IMAGE), pa.array(labels, pa.int64())], columns)
    info = {"info": {"features": {columns[1]: {"_type": "ClassLabel", "names": names}}}}
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(info)}), file, **options
    )


def test_hugging_face_labels_go_by_their_names(tmp_path):
    for shard, label in enumerate([1, 0]):
        file = tmp_path / f"test-0000{shard}-of-00002.parquet"
        write_hub(file, [{"bytes": picture(shard)}], [label], ["dog", "cat"], ("img", "fine_label"))
    assert (labels_of(opened(tmp_path)), read_all(opened(tmp_path))) == (["cat", "dog"], BOTH)
    assert labels_of(opened(tmp_path / "test-*", label_indices=True)) == [1, 0]


@pytest.mark.parametrize("statistics", [True, False])
def test_hugging_face_rows_with_hidden_labels_or_without_bytes(tmp_path, statistics):
    cells = [{"bytes": picture(1), "path": "no.png"}, None, {"path": "x.png"}, {"path": "no.png"}]
    file = write_tree(tmp_path, pictures("x.png")) / "x.parquet"
    write_hub(file, cells, [-1] * 4, ["a"], row_group_size=2, write_statistics=statistics)
    images = opened(file)
    inside, empty, outside, missing = read_all(images)
    assert ([outside, inside], labels_of(images)) == (BOTH, [None] * 4)
    assert isinstance(empty, UnreadableImageError)
    assert isinstance(missing, UnreadableImageError)
    (tmp_path / "x.png").write_bytes(b"new")
    changed = opened(file).listing["stamp"] != images.listing["stamp"]
    assert changed.to_list() == [False, False, True, False]


def test_rows_far_into_a_large_row_group(tmp_path):
    write_hub(tmp_path / "x.parquet", [{"bytes": b"%d" % n} for n in range(5000)], range(5000))
    rows = [0, 1023, 1024, 4999]
    assert list(opened(tmp_path / "x.parquet").read(rows)) == [b"%d" % n for n in rows]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (pa.array([1.0, float("nan")]), [1, None]),
        (pa.array(["cat", "dog"]).dictionary_encode(), ["cat", "dog"]),
        (pa.nulls(2), [None, None]),
    ],
)
def test_a_parquet_table_of_paths(listed, tmp_path, labels, expected):
    pq.write_table(pa.table({"Path": ["a/x.png", "a/y 2.png"], "label": labels}), tmp_path / "t.pq")
    images = opened(tmp_path / "t.pq")
    assert (labels_of(images), read_all(images)) == (expected, BOTH)


@pytest.mark.parametrize(
    ("columns", "keys", "message"),
    [
        ({"file": ["x"]}, {}, "Set `image_column` to one of: file"),
        ({"image": [1]}, {}, "Give paths or encoded images"),
        ({"image": [b"x"], "label": [0.5]}, {}, "not whole numbers"),
        ({"image": [b"x"], "label": [[0, 1]]}, {}, "one name or index each"),
        ({"image": [b"x"], "target": [1]}, {}, "`label_column`"),
        ({"image": [b"x"], "kind": [1]}, {"label_column": "kinds"}, "Did you mean 'kind'"),
    ],
)
def test_bad_parquet_is_refused(tmp_path, columns, keys, message):
    pq.write_table(pa.table(columns), tmp_path / "x.parquet")
    with pytest.raises(DatasetError, match=message):
        opened(tmp_path / "x.parquet", **keys)
