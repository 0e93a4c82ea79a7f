"""What users stored with an earlier release must open in this one. Never regenerate these files."""

from pathlib import Path

import pytest
from PIL import Image

from ssdl_fastai.all import draw_phantom, load_results, predict

STORED = Path(__file__).parent / "stored"


def test_a_model_of_format_1_predicts_as_it_did(tmp_path):
    Image.radial_gradient("L").save(tmp_path / "gradient.png")
    assert predict(STORED / "model-format-1", tmp_path)["p_normal"][0] == pytest.approx(0.001021, rel=0.02)


def test_a_model_of_format_2_predicts_as_it_did(tmp_path):
    Image.radial_gradient("L").save(tmp_path / "gradient.png")
    draw_phantom(0, size=64).image.save(tmp_path / "phantom.png")
    table = predict(STORED / "model-format-2", tmp_path, sensitivity={"opacity": 0.5})
    assert table["status"].tolist() == ["unfamiliar", "ok"]
    assert table["p_normal"].tolist() == pytest.approx([0.2758, 0.6110], abs=0.002)


def test_a_study_of_format_1_opens_whole():
    found = load_results(STORED / "study-format-1")
    assert found.results.shape == (20, 30) and found.curves.shape == (10, 10)
    assert len(found.summary()) == 10 and len(found.gains()) == 8
