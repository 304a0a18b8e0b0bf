import pytest


@pytest.fixture
def images(tmp_path):
    from tests.sites.federation import write_sites

    return write_sites(tmp_path / "images")


@pytest.fixture
def sites(images, tmp_path):
    from tests.sites.federation import Sites

    return Sites(images, tmp_path / "memory")
