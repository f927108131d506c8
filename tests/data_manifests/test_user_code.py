import json
import os
import pickle
import sys

import pytest

from oodlake.data_manifests.user_code import code_digest, load_object, source_files
from oodlake.errors import StudyError
from tests.data_manifests.builders import write_tree

NET = "import json, numpy\ndef make():\n    import helper\n    return helper.VALUE\n"


def test_modules_of_one_name_in_two_folders_do_not_mix(tmp_path):
    for name in "ab":
        write_tree(tmp_path / name, {"net.py": NET, "helper.py": f"VALUE = {name!r}"})
    assert [load_object("net:make", tmp_path / name)() for name in "aba"] == list("aba")


def test_an_edit_of_equal_length_and_time_is_noticed(tmp_path):
    write_tree(tmp_path, {"net.py": NET, "helper.py": "VALUE = 1"})
    make = load_object("net:make", tmp_path)
    assert make() == 1
    assert load_object("net:make", tmp_path) is make is pickle.loads(pickle.dumps(make))
    digest, status = code_digest(make, tmp_path), (tmp_path / "helper.py").stat()
    (tmp_path / "helper.py").write_text("VALUE = 2")
    os.utime(tmp_path / "helper.py", ns=(status.st_atime_ns, status.st_mtime_ns))
    make = load_object("net:make", tmp_path)
    assert make() == 2
    assert code_digest(make, tmp_path) != digest


def test_source_files_are_the_users_own_and_the_digest_ignores_their_place(tmp_path):
    files = {
        "nets/__init__.py": "",
        "nets/big.py": "import numpy, oodlake.errors\nfrom . import parts\ndef make(): import late",
        "nets/parts.py": "from plain.deep import x",
        "plain/deep.py": "x = 1",
        "late.py": "",
    }
    digests = set()
    for base in (tmp_path / "here", tmp_path / "there"):
        write_tree(base, {**files, "unused.py": base.name, "numpy/image.png": ""})
        make = load_object("nets.big:make", base)
        assert source_files(make, base) == sorted(base / name for name in files)
        digests.add(code_digest(make, base))
    assert len(digests) == 1


def test_an_instance_belongs_to_the_module_that_made_it(tmp_path):
    write_tree(tmp_path, {"code/steps.py": "import functools\nstep = functools.partial(int)"})
    step = load_object("code/steps.py:step", tmp_path)
    assert source_files(step, tmp_path) == [tmp_path / "code/steps.py"]


def test_an_importable_package_of_the_users_is_followed(tmp_path, monkeypatch):
    files = {"mine/__init__.py": "from mine.core import Thing", "mine/core.py": "class Thing: ..."}
    monkeypatch.syspath_prepend(write_tree(tmp_path / "src", files))
    thing = load_object("mine:Thing", tmp_path)
    assert source_files(thing, tmp_path) == [tmp_path / "src" / name for name in files]
    del sys.modules["mine"], sys.modules["mine.core"]


def test_a_file_named_as_a_library_loads_without_replacing_it(tmp_path):
    assert load_object("json:loads", tmp_path) is json.loads
    assert load_object("json:VALUE", write_tree(tmp_path, {"json.py": "VALUE = 3"})) == 3
    assert sys.modules["json"] is json


def test_code_without_a_file_has_a_digest_of_its_own(tmp_path):
    def typed(body):
        names = {"__name__": "typed_in"}
        exec(f"class D:\n    def f(self): return [{body} for _ in 'a']", names)
        return names["D"]

    one, again, two = typed(1), typed(1), typed(2)
    assert code_digest(one, tmp_path) == code_digest(again, tmp_path) != code_digest(two, tmp_path)


@pytest.mark.parametrize(
    ("reference", "source", "message"),
    [
        ("net", "", "MODULE:NAME"),
        ("absent:f", "", "no module 'absent'"),
        ("absent.py:f", "", "does not exist"),
        ("net:mak", NET, "Did you mean 'make'"),
        ("net:f", "\nimport not_installed", r"not_installed.*net\.py, line 2"),
        ("net:f", "def f(:", "SyntaxError"),
        ("net:f", "raise SystemExit(3)", "SystemExit"),
    ],
)
def test_errors_name_the_cause(tmp_path, reference, source, message):
    with pytest.raises(StudyError, match=message):
        load_object(reference, write_tree(tmp_path, {"net.py": source}))
