from pathlib import Path
from types import SimpleNamespace

import pytest

import oodlake
from oodlake.cli import main
from tests.studies import write_study

REFERENCE_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def reference_data():
    """Real inputs with known answers. They cannot be redistributed, so they may be absent."""
    if not REFERENCE_DATA.is_dir():
        pytest.skip("the reference data is absent")
    return REFERENCE_DATA


@pytest.fixture
def cli(capsys):
    """Runs `oodlake WORDS` in this process and gives its status, out and err."""

    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def study(tmp_path):
    """The file of a tiny study that has not been run."""
    return write_study(tmp_path / "project")


@pytest.fixture
def store(tmp_path):
    return oodlake.Store(tmp_path / "store")
