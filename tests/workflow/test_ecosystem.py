"""A model folder in fastai's hands, and in ONNX Runtime's."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.interpret import ClassificationInterpretation
from fastai.learner import load_learner
from PIL import Image

from ssdl_fastai.callback.gradcam import GradCAM, grad_cam
from ssdl_fastai.core.messages import InputError
from ssdl_fastai.pixels.resizing import to_pixels
from ssdl_fastai.study.results import load_results
from ssdl_fastai.workflow.as_learner import load_as_learner
from ssdl_fastai.workflow.onnx_export import export_onnx
from ssdl_fastai.workflow.prediction import predict
from ssdl_fastai.workflow.training import train

STORED = Path(__file__).parent.parent / "stored"


@pytest.fixture(scope="module")
def runs(phantoms, tiny, tmp_path_factory):
    root, settings = tmp_path_factory.mktemp("runs"), tiny | {"backbone": "test_resnet", "precision": "float32"}
    train(phantoms.labelled, out=root / "frozen", **settings)
    train(phantoms.labelled, out=root / "finetune", recipe="finetune", **settings | {"lr": 0.01})
    train(phantoms.labelled, out=root / "bfloat16", **settings | {"precision": "bfloat16"})
    return {name: root / name for name in ("frozen", "finetune", "bfloat16")} | {"stored": STORED / "model-format-1"}


def expected(run, files):
    return predict(run, files)[["p_normal", "p_opacity"]].to_numpy()


@pytest.mark.parametrize("name", ["frozen", "finetune", "bfloat16", "stored"])
def test_the_learner_predicts_as_the_model_folder_does(runs, phantoms, tmp_path, name):
    Image.open(phantoms.pool[0]).resize((900, 700)).save(tmp_path / "large.jpg")  # decoded at a reduced scale
    learn, files = load_as_learner(runs[name]), [*phantoms.pool[-9:], tmp_path / "large.jpg"]
    wanted = expected(runs[name], files)
    np.testing.assert_allclose(learn.get_preds(dl=learn.dls.test_dl(files))[0], wanted, atol=1e-6)
    for item in (files[0], str(files[0]), Image.open(files[0]), np.array(Image.open(files[0]))):
        label, number, probabilities = learn.predict(item)
        np.testing.assert_allclose(probabilities, wanted[0], atol=1e-6)
        assert label == ["normal", "opacity"][number] and number == wanted[0].argmax()


def test_fastai_can_show_and_interpret_it(runs, phantoms):
    table = phantoms.test[:11].assign(label=["OPACITY "] * 3 + ["normal"] * 8)  # not the folders' names
    learn = load_as_learner(runs["frozen"], table)
    interpretation = ClassificationInterpretation.from_learner(learn)
    counts = np.zeros((2, 2))
    np.add.at(counts, ([1] * 3 + [0] * 8, expected(runs["frozen"], table["file"]).argmax(1)), 1)
    assert (interpretation.confusion_matrix() == counts).all()
    assert learn.validate()[1] == pytest.approx(counts.trace() / 11)
    for show in (learn.dls.show_batch, learn.show_results, lambda: interpretation.plot_top_losses(4)):
        show()
        assert sum(len(ax.images) for ax in plt.gcf().axes) >= 4
        plt.close("all")
    assert learn.get_preds(dl=learn.dls.test_dl(phantoms.pool[-2:], with_labels=True))[1].tolist() == [1, 1]
    with pytest.raises(InputError, match="your own split"):
        learn.fit(1)
    with pytest.raises(InputError, match="Unknown class 'cat'"):
        load_as_learner(runs["frozen"], table.assign(label=["normal"] * 10 + ["cat"]))


def test_grad_cam_works_on_it(runs, phantoms):
    learn, cam, files = load_as_learner(runs["frozen"]), GradCAM(), phantoms.pool[:3]
    learn.get_preds(dl=learn.dls.test_dl(files), cbs=cam)
    direct, _ = grad_cam(learn.model, torch.stack([to_pixels(file, 64) for file in files]) / 255)
    assert cam.maps.shape == (3, 64, 64) and torch.allclose(cam.maps, direct, atol=1e-4)


def test_its_export_holds_no_file_name(runs, phantoms, tmp_path):
    learn = load_as_learner(runs["frozen"], phantoms.test)
    before = learn.predict(phantoms.pool[0])[2]
    learn.export(tmp_path / "export.pkl")
    assert b"north-00" not in (tmp_path / "export.pkl").read_bytes()
    assert torch.allclose(load_learner(tmp_path / "export.pkl").predict(phantoms.pool[0])[2], before)


@pytest.mark.parametrize("name", ["finetune", "stored"])  # test_calibrating.py has a frozen model of today
def test_onnx_runtime_predicts_the_same(runs, phantoms, tmp_path, name):
    runtime = pytest.importorskip("onnxruntime")
    path = export_onnx(runs[name], tmp_path / "model.onnx")
    session = runtime.InferenceSession(path)
    about = session.get_modelmeta().custom_metadata_map
    assert json.loads(about["classes"]) == ["normal", "opacity"] and "from 0 to 1" in about["input"]
    assert list(tmp_path.glob("[!.]*")) == [path]  # the weights are inside it
    assert b"classifier.py" not in path.read_bytes() and b"site-packages" not in path.read_bytes()
    for files in (phantoms.pool[:1], phantoms.pool[8:15]):
        images = torch.stack([to_pixels(file, int(about["size"])) for file in files]) / 255
        (probabilities,) = session.run(None, {"images": images.numpy()})
        np.testing.assert_allclose(probabilities, expected(runs[name], files), atol=1e-4)
    assert np.ptp(probabilities[:, 0]) > 1e-3
    with pytest.raises(InputError, match="already exists"):
        export_onnx(runs[name], path)


def test_export_without_the_extra_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match="pip install onnx"):
        export_onnx(STORED / "model-format-1", tmp_path / "model.onnx")


def test_study_results_show_as_a_table():
    found = load_results(STORED / "study-format-1")
    assert "20 runs, 0 failed" in found._repr_html_() and found._repr_html_().count("±") == 11
    found.results["task"] = "<script>$x$"
    assert "<script>" not in found._repr_html_() and "&lt;script&gt;$x$" in found._repr_html_()
    found.results["status"] = "failed"
    assert "20 failed" in found._repr_html_() and "20 failed" in repr(found)
