import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import DataBlock
from skimage.filters import threshold_otsu
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.covariance import EmpiricalCovariance

from ssdl_fastai.all import (
    BackboneSpec,
    FixedShare,
    InputError,
    Mahalanobis,
    OODFilter,
    Otsu,
    TwoMeans,
    XRayBlock,
    read_splits,
    write_phantoms,
)
from ssdl_fastai.core.presets import FILTERS

SPEC = BackboneSpec("resnet18", size=64, weights="none")
NAMES = [*FILTERS, "share:0.5"]


def cloud(n, shift=0.0, seed=0):
    return np.random.default_rng(seed).normal(1, 0.5, (n, 768)) + shift * np.cos(np.arange(768))


@pytest.mark.parametrize("seed", range(5))
def test_the_papers_parts_agree_with_other_libraries(seed):
    rng = np.random.default_rng(seed)
    labelled, pool = rng.normal(size=(60, 8)), np.vstack([rng.normal(size=(50, 8)), rng.normal(2, 1, (40, 8))])
    scores = Mahalanobis().fit(labelled).score(pool)
    assert scores == pytest.approx(EmpiricalCovariance().fit(labelled).mahalanobis(pool) * 59 / 60)
    assert Otsu()(scores) == threshold_otsu(scores, nbins=54)
    sides = scores[scores <= TwoMeans()(scores)], scores[scores > TwoMeans()(scores)]
    best = KMeans(2, n_init=20, tol=0, random_state=0).fit(scores[:, None]).inertia_
    assert sum(side.var() * len(side) for side in sides) == pytest.approx(best, rel=0.01)
    assert [(scores <= FixedShare(share)(scores)).sum() for share in (0, 0.6, 1)] == [90, 36, 0]


@pytest.mark.parametrize("n_foreign", [0, 60, 100])
def test_ten_labels_768_features_and_any_contamination(n_foreign):
    pool = np.vstack([cloud(n_foreign, 1, seed=1), cloud(100 - n_foreign, seed=2)])
    assert OODFilter().fit(cloud(10)).predict(pool).tolist() == [-1] * n_foreign + [1] * (100 - n_foreign)


def test_features_centred_on_zero():
    assert (
        OODFilter(cloud(10) - 1).predict(np.vstack([cloud(5, seed=1) - 1, cloud(5, seed=2)])).tolist()
        == [1] * 5 + [-1] * 5
    )


def test_labels_spare_a_very_rare_class():
    labelled, labels = np.vstack([cloud(200), 2 * cloud(3, seed=1)]), ["well"] * 200 + ["sick"] * 3
    assert (OODFilter(labelled).predict(2 * cloud(20, seed=2)) == -1).all()
    assert (OODFilter(labelled, labels).predict(2 * cloud(20, seed=2)) == 1).all()


def test_copies_among_the_labels_change_nothing():
    plain, copied = OODFilter(cloud(10)), OODFilter(np.vstack([cloud(10), cloud(10), cloud(10) + 1e-3]))
    assert copied.score_samples(cloud(5, seed=1)) == pytest.approx(plain.score_samples(cloud(5, seed=1)))


@pytest.mark.parametrize("name", NAMES)
def test_degenerate_pools(name):
    ood = OODFilter.named(name, cloud(10))
    assert len(ood([])) == len(ood(np.empty((0, 768)))) == 0
    assert ood.decisions().empty and ood.plot_scores().axes
    assert len(ood(np.repeat(cloud(1, seed=1), 6, axis=0))) == 6
    assert len(ood(cloud(1, seed=1))) == 1


def test_too_few_distinct_labels_keep_everything(capsys):
    assert len(OODFilter(np.repeat(cloud(1), 8, axis=0))(cloud(5, 3))) == 5
    assert "keeps the whole pool" in capsys.readouterr().err


def test_scikit_learns_manner():
    ood = clone(OODFilter(threshold=FixedShare(0.5))).set_params(score=Mahalanobis())
    assert ood.fit(torch.tensor(cloud(10)))(torch.tensor(cloud(8, seed=1))).shape == (4, 768)
    with pytest.raises(InputError, match="768"):
        ood.predict(np.ones((2, 5)))
    with pytest.raises(InputError, match="finite"):
        ood.predict(np.full((2, 768), np.nan))


@pytest.mark.parametrize("n_familiar", [0, 1, 5])
def test_in_a_data_block_no_file_is_touched(n_familiar, phantoms, tmp_path, capsys):
    write_phantoms(tmp_path, 2, 2, hospital="east", size=64)
    (tmp_path / "broken.png").touch()
    for file in phantoms.pool[:n_familiar]:
        shutil.copy(file, tmp_path)
    before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    ood = OODFilter(phantoms.labelled["file"], backbone=SPEC)
    pool = DataBlock(blocks=XRayBlock, get_items=ood).datasets(tmp_path)
    assert [file.name for file in pool.items] == [file.name for file in phantoms.pool[:n_familiar]]
    assert before == {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    assert ("None is like" in capsys.readouterr().err) == (n_familiar == 0)
    assert sum(len(ax.images) for ax in ood.plot_gallery().axes) == 4 + n_familiar


def test_the_command(phantoms, tmp_path, ssdl):
    write_phantoms(tmp_path / "pool", 3, 0, hospital="east", size=64)
    shutil.copy(phantoms.pool[0], tmp_path / "pool")
    options = ["--backbone", "resnet18", "--weights", "none", "--set", "size=64", "--plots", tmp_path]
    assert (
        ssdl("filter", phantoms.root / "labelled", tmp_path / "pool", "--csv", tmp_path / "out.csv", *options).status
        == 0
    )
    table = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert table.columns.tolist() == ["file", "score", "kept"]
    assert table["kept"].tolist() == ["false"] * 3 + ["true"]
    assert (tmp_path / "filter-gallery.png").exists()


def test_a_real_dirty_pool(shared):
    split = read_splits(shared / "cxr/splits/pneumonia-dirty-20.csv")[0]
    pool = split[split["role"] == "unlabelled"][::4]
    dropped = OODFilter(split[split["role"] == "labelled"]).predict(pool) == -1
    assert dropped[pool["label"] == "foreign"].mean() >= 0.95
    assert dropped[pool["label"] != "foreign"].mean() <= 0.1
