import shutil
from contextlib import ExitStack

import pytest

from ssdl_fastai.data.options import sheet_options
from ssdl_fastai.label import watching
from ssdl_fastai.label.opening import open_sitting
from ssdl_fastai.pixels.phantoms import draw_phantom


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """These tests' edits are whole at once."""
    monkeypatch.setattr(watching, "_STILL", 0)


@pytest.fixture(scope="session")
def tiny(tiny):
    """These tests are about which files go where, so the smallest network serves."""
    return tiny | {"backbone": "test_resnet", "epochs": 1}


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    """Twenty patients with two images each, like `p07_a.png`. Those with an odd number are sick."""
    folder = tmp_path_factory.mktemp("archive")
    for seed in range(40):
        draw_phantom(seed, sick=seed // 2 % 2, size=48).image.save(folder / f"p{seed // 2:02}_{'ab'[seed % 2]}.png")
    return folder


@pytest.fixture
def images(archive, tmp_path):
    return shutil.copytree(archive, tmp_path / "images")


@pytest.fixture
def sit(images, tmp_path):
    """Open a sitting on `images`, and end the one before."""
    with ExitStack() as stack:

        def sit(classes=("normal", "opacity"), sheet="labels.csv", test_size=0, seed=0, pool=images, **options):
            stack.close()
            opened = open_sitting(pool, tmp_path / sheet, classes, sheet_options(**options), test_size, seed)
            return stack.enter_context(opened)

        yield sit
