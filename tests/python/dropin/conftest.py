import pytest

import blksprs as bs


@pytest.fixture(autouse=True)
def restore_switches():
    yield
    bs.utils.enable_validation()
    bs.utils.enable_contiguous()
