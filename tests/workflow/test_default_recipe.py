"""The default recipe's promises, on phantoms and on real X-rays."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from ssdl_fastai.all import (
    FewLabelClassifier,
    InputError,
    embed,
    find_images,
    get_recipe,
    load_model,
    predict,
    read_labels,
    read_splits,
    train,
)
from ssdl_fastai.core.messages import quiet
from ssdl_fastai.head.metrics import expected_calibration_error
from ssdl_fastai.workflow.assessment import assess
from ssdl_fastai.workflow.fitting import fit
from ssdl_fastai.workflow.frozen_route import FrozenRoute
from ssdl_fastai.workflow.learners import train_learner


@pytest.fixture(scope="module")
def tiny(tiny):
    return tiny | {"backbone": "test_resnet"}


def test_train_runs_the_estimator_on_what_embed_gives(phantoms, tiny):
    recipe, labelled = get_recipe(**tiny | {"epochs": 0, "altered": 0, "filter": "none"}), phantoms.labelled
    fitted, X = fit(labelled, phantoms.pool, recipe), embed([*labelled["file"], *phantoms.pool], recipe)
    by_hand = FewLabelClassifier().fit(X, [*labelled["label"], *[-1] * len(phantoms.pool)])
    ours = predict(fitted.classifier, phantoms.pool).filter(like="p_")
    assert fitted.learner is None and np.allclose(ours, by_hand.predict_proba(X[len(labelled) :]), atol=2e-3)


def test_embed_keeps_the_order_and_refuses_an_unreadable_image(phantoms, tiny, tmp_path):
    files = find_images(phantoms.root / "test")
    assert (embed(phantoms.root / "test", **tiny)[::-1] == embed(files[::-1], **tiny)).all()
    assert embed(Image.open(files[0]), **tiny).shape[0] == 1
    (tmp_path / "broken.png").write_bytes(b"no image")
    with pytest.raises(InputError, match="broken"):
        embed([files[0], tmp_path / "broken.png"], **tiny)


@pytest.mark.parametrize(("n_images", "altered", "expected"), [(4, 96, 12), (20, 7, 7), (20, 0, 0)])
def test_altered_views_are_bounded(phantoms, tiny, n_images, altered, expected):
    files = [*phantoms.labelled["file"], *phantoms.pool][:n_images]
    route = FrozenRoute(get_recipe(**tiny, altered=altered)).for_images(files, 4, seed=0)
    assert len(route.altered.get("views", [])) == expected


@pytest.mark.parametrize("settings", [{"guard": False}, {"method": "fixmatch-pbc"}, {"route": "finetune"}])
def test_a_recipe_with_no_closed_form_gets_epochs(settings):
    assert get_recipe().epochs == 0 < get_recipe(**settings | {"epochs": 0}).epochs


def plain_run(method, pool_shift=0):
    torch.manual_seed(0)
    labels, truth = torch.tensor([0] * 16 + [1] * 2), torch.arange(200) % 2
    known, pool, test = (
        torch.randn(len(one), 1, 40) + 0.1 * torch.randn(len(one), 2, 40) + 0.8 * one[:, None, None]
        for one in (labels, truth, truth)
    )
    route = FrozenRoute(get_recipe("plain", method=method, epochs=3))
    start = route.start(known, labels, pool + pool_shift).logits(test)
    trained = train_learner(route, "ab", known, labels, pool + pool_shift, 10, 0).training
    readout = trained.finish().readout
    assert readout.linear is trained.module and not readout.is_calibrated and not start.any()
    return readout.centring, trained.logits(test).softmax(1)[truth == 1, 1].mean()


def test_the_plain_recipe_shows_a_method_by_itself():
    (centring, without), (other, with_pbc) = plain_run("mixmatch"), plain_run("mixmatch-pbc")
    assert 1 - with_pbc < 0.85 * (1 - without)  # what is denied to the rare class
    assert centring.centre.equal(other.centre) and centring.centre.equal(plain_run("mixmatch", 5)[0].centre)


def test_a_collapse_is_said_plainly(phantoms, tiny, capsys):
    fitted = fit(phantoms.labelled, phantoms.pool, get_recipe("finetune", **tiny))
    fitted.classifier.head.bias.data[0] = 100
    with quiet():
        said = assess(fitted).warnings[0]
    assert "collapsed to one class: the model answers 'normal'" in said and said in capsys.readouterr().err


def test_prevalence_through_the_command(phantoms, tiny, tmp_path, ssdl):
    train(phantoms.labelled, phantoms.pool, out=tmp_path, **tiny)

    def predicted(*options):
        done = ssdl("predict", tmp_path, phantoms.root / "test", "--csv", tmp_path / "p.csv", *options)
        return pd.read_csv(tmp_path / "p.csv"), done.err

    (plain, said), (rare, said_rare) = predicted(), predicted("--prevalence", "Opacity=10%")
    assert "50% normal, 50% opacity" in said and "90% normal, 10% opacity" in said_rare
    assert (rare["p_opacity"] / rare["p_normal"] * 9).tolist() == pytest.approx(
        plain["p_opacity"] / plain["p_normal"], rel=1e-3
    )
    assert "Did you mean 'opacity'" in ssdl("predict", tmp_path, phantoms.root, "--prevalence", "opacty=0.1").err


def test_a_fine_tuned_model_says_what_it_assumes(phantoms, tiny, tmp_path, capsys):
    train(phantoms.labelled, out=tmp_path, recipe="finetune", method="supervised", guard=False, **tiny)
    predict(tmp_path, phantoms.pool[:1])
    assert "80% normal, 20% opacity, and are not calibrated" in capsys.readouterr().err
    with pytest.raises(InputError, match="ssdl calibrate"):
        predict(tmp_path, phantoms.pool[:1], sensitivity={"opacity": 0.9})


@pytest.fixture(scope="module")
def real(shared, tmp_path_factory):
    split = read_splits(shared / "cxr/splits/pneumonia-rare-20.csv")[0]
    labelled, pool, test = (split[split["role"] == role] for role in ("labelled", "unlabelled", "test"))
    return train(labelled, pool["file"], test, out=tmp_path_factory.mktemp("real"))


def test_a_rare_class_in_a_real_pool(real):
    assert real.metrics["value"][0] >= 0.85
    assert expected_calibration_error(real.test.truth, real.test.probabilities) <= 0.1


@pytest.fixture(scope="module")
def fine_tuned(real, tmp_path_factory):
    labels, test = (read_labels(real.folder / f"used-{name}.csv") for name in ("labels", "test"))
    quick = {"recipe": "finetune", "epochs": 1, "steps_per_epoch": 10, "batch_size": 4}
    return train(labels, None, test[::4], out=tmp_path_factory.mktemp("tuned"), **quick)


@pytest.mark.parametrize("model", ["real", "fine_tuned"])
def test_what_is_no_chest_x_ray_gets_no_label(model, shared, tmp_path, request):
    real = request.getfixturevalue(model)
    Image.new("L", (300, 300)).save(tmp_path / "black.png")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(300, 300), dtype=np.uint8)).save(
        tmp_path / "noise.png"
    )
    others = [find_images(shared / "cxr/images" / folder)[:4] for folder in ("cohen/ct", "bccd")]
    table = predict(load_model(real.folder), [tmp_path, *others[0], *others[1]])
    assert set(table["status"]) == {"unfamiliar"} and set(table["label"]) == {""} and table["p_normal"].notna().all()
    assert real.test.unfamiliar <= 0.05 * len(real.test.truth)
