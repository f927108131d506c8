import base64
import hashlib
import io
import re
import shutil

import pytest
from PIL import Image

from oodlake.report import Report, write_report
from tests.engine.scored import measured, scored


@pytest.fixture
def results(tmp_path):
    """Image i of `moss` is grey of level 20·i and scores i. The threshold is 7."""
    folder = tmp_path / "moss"
    folder.mkdir()
    files = [folder / f"private-{i}.jpg" for i in range(10)]
    upright = Image.Exif()
    upright[0x0112] = 6
    for i, file in enumerate(files):
        Image.new("L", (400, 200), 20 * i).save(file, exif=upright, comment="secret place")
    digests = [hashlib.sha256(file.read_bytes()).digest()[:16] for file in files]
    results = measured(
        scored("val", "id+", [7, 8, 9]),
        scored("moss", "semantic", range(10), key=[f.name for f in files], digest=digests),
        options={"moss": {"images": {"name": "moss", "path": str(folder)}}},
    )
    results.save(tmp_path / "results")
    return results


def pictures(page):
    found = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)"', page.read().decode())
    return [base64.b64decode(text) for text in found]


def shown(page):
    return [round(Image.open(io.BytesIO(p)).getpixel((0, 0))[0] / 20) for p in pictures(page)]


def test_the_accepted_outliers_are_shown_surest_first_upright_and_bare(results):
    page = write_report(results)
    assert shown(page) == [9, 8, 7]
    assert Image.open(io.BytesIO(pictures(page)[0])).size == (64, 128)
    assert b"secret" not in pictures(page)[0]


def test_a_changed_or_deleted_image_is_never_shown(results, tmp_path):
    Image.new("L", (8, 8), 255).save(tmp_path / "moss" / "private-9.jpg")
    (tmp_path / "moss" / "private-7.jpg").unlink()
    page = write_report(results)
    assert shown(page) == [8]
    assert b"changed or gone since the run: 2" in page.read()


def test_absent_images_are_noted(results, tmp_path):
    shutil.rmtree(tmp_path / "moss")
    assert b"The images of moss are not at hand." in write_report(results).read()


def test_the_switch_leaves_out_images_and_their_names(results, cli):
    assert cli("report", results.location, "--no-thumbnails").status == 0
    page = results.location / "report.html"
    assert shown(page) == [] and b"private-" not in page.read()


def test_each_set_takes_its_turn_and_rejected_right_predictions_follow():
    report = Report(
        measured(
            scored("val", ["id+"] * 20 + ["id-"] * 2, [*range(20), 0.5, 30]),
            scored("a", "semantic", [5, 9, 0]),
            scored("b", "semantic", [2, 3]),
        )
    )
    assert [[m.key for m in gallery.mistakes] for gallery in report.galleries] == [
        ["val/21.png"],
        ["a/1.png", "b/1.png", "a/0.png", "b/0.png"],
        ["val/0.png"],
    ]
