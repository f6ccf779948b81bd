"""Selection of the study database, and its error messages."""

import pytest

from rangeline.shared.errors import InvalidInputError, UnavailableError
from rangeline.shared.settings import Settings
from rangeline.training.search.storage import StudyStorage
from support.harness import create_settings


@pytest.mark.parametrize("url_template", ["me:secret@{}", "me@{}?password=secret"])
def test_unreachable_database_error_omits_the_password(tmp_path, url_template):
    url = "postgresql://" + url_template.format(
        f"127.0.0.1:{create_settings(tmp_path).port}/studies"
    )
    with pytest.raises(UnavailableError, match=r"me.*@127.0.0.1.* cannot be opened") as error:
        StudyStorage(Settings(home=str(tmp_path), study_url=url))
    assert "secret" not in str(error.value)


def test_sqlite_path_may_contain_url_metacharacters(tmp_path):
    storage = StudyStorage(Settings(home=str(tmp_path / "why? 100%41")))
    assert (storage.directory / "studies.db").exists()


@pytest.mark.parametrize("url", ["mysql://me:secret@host/db", "secret"])
def test_unsupported_database_url_error_omits_the_password(tmp_path, url):
    with pytest.raises(InvalidInputError, match="RANGELINE_STUDY_URL") as error:
        StudyStorage(Settings(home=str(tmp_path), study_url=url))
    assert "secret" not in str(error.value)
