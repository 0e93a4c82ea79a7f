"""What users see of public objects in Jupyter, and of progress in a log."""

import numpy as np
import pytest
from sklearn.base import clone

from ssdl_fastai.all import BackboneSpec, OODFilter, draw_phantom, get_recipe, quiet, trim_cache
from ssdl_fastai.core.messages import Progress
from ssdl_fastai.encoder import embeddings
from ssdl_fastai.encoder.embeddings import Embedder, frozen_encoder
from ssdl_fastai.workflow.fitting import fit


def displayed(value):
    return pytest.importorskip("IPython.core.formatters").DisplayFormatter().format(value)[0]


def test_a_filter_says_what_it_did_and_names_no_file(phantoms):
    assert displayed(OODFilter(phantoms.labelled)) == {"text/plain": "OODFilter(LeaveOneOut; not fitted yet)"}
    rows = np.random.default_rng(0).normal(size=(30, 50))
    ood = clone(OODFilter(rows[:20]))
    ood(np.vstack([rows[20:], rows[:2] + 9]))
    assert "ShrunkMahalanobis, LeaveOneOut; kept 10 of 12" in repr(ood)


def test_recipes_fits_phantoms_and_the_cache(phantoms, tiny):
    page = displayed(get_recipe(weights="<script>", epochs=7))["text/html"]
    assert "<b>&lt;script&gt;</b>" in page and page.count("<b>") == 2
    shown = displayed(
        fit(phantoms.labelled, phantoms.pool, get_recipe(**tiny | {"backbone": "test_resnet"}, filter="none"))
    )
    assert shown["text/plain"] == "Fit(normal, opacity; 6 steps, 24 unlabelled images)"
    assert "guessed_opacity" in shown["text/html"]
    assert "image/png" in displayed(draw_phantom(0))
    assert "of 10 GB" in displayed(trim_cache())["text/plain"]


def test_a_log_gets_one_line_for_a_slow_stage_however_many_its_chunks(phantoms, monkeypatch, capsys):
    def embed_all():
        spec = BackboneSpec("test_resnet", 32, "none")
        return [rows for rows, _ in Embedder(frozen_encoder(spec)).stream(phantoms.pool)]

    monkeypatch.setattr(embeddings, "_CHUNK", 10)
    monkeypatch.setattr(Progress, "log_interval", np.inf)
    monkeypatch.setattr(Progress, "worth_telling", 0)
    assert np.concatenate(embed_all()).tolist() == list(range(24))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Embedding: 24 images in ")
    with quiet():
        embed_all()
    monkeypatch.setattr(Progress, "worth_telling", np.inf)
    embed_all()
    assert not capsys.readouterr().err
