import functools

import pytest

from tests.support.media import write_media_checkpoint


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    return functools.cache(lambda family: write_media_checkpoint(tmp_path_factory.mktemp(family), family))
