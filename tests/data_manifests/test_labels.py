import numpy as np
import polars as pl
import pytest

from oodlake.data_manifests.labels import resolve_classes, resolve_labels
from oodlake.errors import DatasetError
from tests.data_manifests.builders import describe, opened, pictures, write_tree

ABCD = ["a", "b", "c", "d"]


def first(labels, /, names=ABCD, count=None, **keys):
    targets = resolve_labels(pl.Series(labels), describe(**keys), names, count or len(names))
    return None if targets is None else targets.first.tolist()


@pytest.mark.parametrize("names", [None, [f"n{number:08}" for number in range(12)]])
def test_l1_numbered_folders_are_indices_not_ranks(tmp_path, names):
    listing = opened(write_tree(tmp_path, pictures(*(f"{n}/x.png" for n in range(12))))).listing
    assert first(listing["label"], names, 12) == [0, 1, 10, 11, 2, 3, 4, 5, 6, 7, 8, 9]


def test_l2_folders_map_through_class_names(tmp_path):
    assert first(opened(write_tree(tmp_path, pictures("b/x.png", "d/x.png"))).listing["label"]) == [
        1,
        3,
    ]
    with pytest.raises(DatasetError, match=r"'set'.*'e' fits no class"):
        first(opened(write_tree(tmp_path, pictures("e/x.png"))).listing["label"])


def test_l4_loose_images_never_become_class_0(tmp_path):
    assert first(opened(write_tree(tmp_path, pictures("x.png"))).listing["label"]) is None
    with pytest.raises(DatasetError, match="1 of its 2 images have no label"):
        first(opened(write_tree(tmp_path, pictures("a/x.png"))).listing["label"])


def test_names_that_are_numbers_win_over_indices():
    assert first(["10", "2"], ["0", "1", "10", "2"]) == [2, 3]
    assert first([1, 2], ["0", "1", "10", "2"]) == [1, 2]
    with pytest.raises(DatasetError, match="'1' fits no class"):
        first(["1"], ["3", "7"])


def test_indices_as_other_programs_write_them():
    assert first(["03", "2.0", "1.000000000000000000e+00"]) == [3, 2, 1]


def test_case_spacing_and_unicode_form_matter_only_where_they_tell_classes_apart():
    assert first(["Golden_Retriever ", "cafe\u0301"], ["caf\u00e9", "golden retriever"]) == [1, 0]
    assert first(["A", "a"], ["a", "A"]) == [1, 0]
    assert first(["X", "x"], label_map={"x": "c", "X": "d"}) == [3, 2]
    with pytest.raises(DatasetError, match="name of the classes 0, 1"):
        first(["CRANE"], ["crane", "Crane"])


def test_a_repeated_class_name_is_refused_only_when_it_is_used():
    names = ["missile", "dog", "missile"]
    assert first(["dog"], names) == [1]
    with pytest.raises(DatasetError, match="name of the classes 0, 2"):
        first(["missile"], names)
    assert first(["missile", "dog"], names, label_map={"missile": [2, 0]}) == [2, 1]


@pytest.mark.parametrize(
    ("labels", "keys", "message"),
    [
        (["cat"], {"names": None, "count": 2}, "no `class_names`"),
        (["4"], {}, "from 0 to 3"),
        ([-1], {}, "from 0 to 3"),
        (["a", "2"], {}, "mix class names with numbers"),
        ([0, 1], {"label_map": {"0": "d"}}, "lacks the labels 1"),
        (["x"], {"label_map": {"x": "e"}}, "`label_map` for 'x'.*'e' fits no class"),
        (["x"], {"label_map": {"x": []}}, "give 'x' a class"),
        (["xy"], {"label_map": {"Xy": "a", "XY": "b"}}, "fits several"),
        (["x"], {"label_map": {"x": "a", "X.": "b"}}, "fits several"),
        (["1.000"], {}, "'1.000' fits no class"),
        (["1.5e+00"], {}, "fits no class"),
        (["a", "b"], {"classes": ["a"]}, "outside its `classes`: 'b'"),
        (["a"], {"classes": []}, "is empty"),
    ],
)
def test_labels_that_fit_no_class_are_refused(labels, keys, message):
    with pytest.raises(DatasetError, match=message):
        first(labels, **keys)


def test_semantic_and_ignored_labels_are_no_classes():
    assert first(["a", "zebra", None], role="semantic") is None
    assert first(["zebra"], labels=False) is None


def test_label_maps_and_class_lists_in_files(tmp_path):
    write_tree(tmp_path, {"m.csv": "Label;Class\nx;a\nx;2\ny;d\n", "c.txt": "d\n2\nd\n"})
    keys = {"label_map": tmp_path / "m.csv", "classes": tmp_path / "c.txt"}
    assert resolve_classes(describe(**keys), ABCD, 4).tolist() == [2, 3]
    assert resolve_classes(describe(), ABCD, 4) is None
    assert first(["y", "x"], **keys) == [3, 2]  # of x's classes, the one within the subset
    write_tree(tmp_path, {"m.csv": "label,class\n\u00e9,a\ne\u0301,c\n"})  # one label, to the eye
    assert first(["\u00e9"], **keys) == [2]
    write_tree(tmp_path, {"m.csv": "label,class\nx,a\ny,\n"})
    with pytest.raises(DatasetError, match="line 3: a cell is empty"):
        first(["x"], **keys)


@pytest.mark.parametrize("most", [1, 4])
def test_targets_agree_with_sets_of_classes(most):
    random = np.random.default_rng(most)
    right = {f"l{n}": random.choice(9, random.integers(most) + 1).tolist() for n in range(6)}
    labels, prediction = random.choice(list(right), 500), random.integers(0, 12, 500)
    targets = resolve_labels(pl.Series(labels), describe(label_map=right), None, 12)
    assert targets.is_right(prediction).tolist() == [
        guess in right[label] for guess, label in zip(prediction, labels, strict=True)
    ]
    assert targets.any_in([2, 5]).tolist() == [bool({2, 5} & set(right[name])) for name in labels]


def test_real_renditions_have_many_right_classes(reference_data):
    photos = reference_data / "photos"
    wnids = sorted(folder.name for folder in (photos / "fit").iterdir())
    labels = opened(photos / "renditions").listing["label"]
    targets = resolve_labels(
        labels, describe(label_map=photos / "renditions_labels.csv"), wnids, 1000
    )
    golden_retriever = np.full(270, wnids.index("n02099601"))
    assert targets.is_right(golden_retriever).tolist() == (labels == "dog").to_list()
