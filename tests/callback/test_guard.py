"""The callbacks with their default arguments, in learners of any kind."""

import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import CancelFitException
from fastai.losses import CrossEntropyLossFlat, LabelSmoothingCrossEntropy, LabelSmoothingCrossEntropyFlat
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, tabular_learner
from fastai.vision.all import Callback, DataLoader, DataLoaders, ImageDataLoaders, Learner, Resize, load_learner
from test_mixmatch import blobs, image_loaders, pytestmark, small_learner  # noqa: F401
from torch import nn

from ssdl_fastai.all import FixMatch, FreeMatch, GradCAM, InputError, MixMatch, PBCLoss, SoftMatch
from ssdl_fastai.callback import survey
from ssdl_fastai.callback.export import export_plain
from ssdl_fastai.core.hardware import seeded

METHODS = [MixMatch, FixMatch, FreeMatch, SoftMatch]


def clouds(common, rare):
    classes = torch.tensor([0] * common + [1] * rare)
    return torch.randn(len(classes), 8) + 1.2 * classes[:, None], classes


def jitter(batch):
    return batch[0] + torch.randn_like(batch[0]), *batch[1:]


def accuracy(method, pool, **options):
    scores = []
    for seed in range(5):
        with seeded(seed):
            labelled, (test, truth) = list(zip(*clouds(8, 2), strict=True)), clouds(300, 300)
            model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
            dls = DataLoaders(DataLoader(labelled, bs=20, shuffle=True, after_batch=jitter), DataLoader([], bs=20))
            learn = Learner(dls, model, PBCLoss([8, 2]))
            learn.fit(1, 0.03, cbs=method(clouds(*pool)[0], steps=50, **options))
        scores.append((learn.model.cpu().eval()(test).argmax(1) == truth).float().mean().item())
    return np.mean(scores)


@pytest.fixture(scope="module")
def without_pool():
    return accuracy(MixMatch, (0, 0))


@pytest.mark.parametrize("method", METHODS)
def test_a_pool_of_one_class_does_no_harm(method, without_pool):
    assert accuracy(method, (100, 0)) > without_pool - 0.02


def test_overlapping_classes_harm_only_the_published_method(without_pool):
    assert accuracy(MixMatch, (50, 50), guard=False) + 0.05 < without_pool < accuracy(MixMatch, (50, 50))


def test_foreign_items_are_never_drawn_and_the_last_line_says_so(capsys):
    class Drawn(Callback):
        run_valid, rows = False, ()

        def after_batch(self):
            self.rows = {*self.rows, *self.mix_match.feed.rows}

    dls, pool, _ = blobs()
    with seeded(0):
        small_learner(dls, [MixMatch(torch.cat([pool, pool[:30] + 30])), drawn := Drawn()]).fit(1)
    assert len(drawn.rows) > 50 and max(drawn.rows) < 60
    assert f"The guard kept {len(drawn.rows)} of 90 unlabelled items, and trusted its" in capsys.readouterr().err
    small_learner(dls, MixMatch(pool + 30)).fit(1)
    assert "kept 0 of 60 unlabelled items, and trained on the labels alone" in capsys.readouterr().err


def test_a_teacher_that_many_labels_show_to_be_poor_leaves_the_fit_to_the_labels(capsys):
    def weights(n_pool):
        with seeded(0):
            points = torch.randn(400, 5)
            items = list(zip(points[:300], torch.randint(2, (300,)), strict=True))
            learn = small_learner(DataLoaders(*[DataLoader(items, bs=50)] * 2), MixMatch(points[300:][:n_pool]))
            learn.fit(1)
        return torch.cat([value.flatten() for value in learn.model.state_dict().values()])

    assert torch.equal(weights(100), weights(0))
    assert "trained on the labels alone, as it guessed too many" in capsys.readouterr().err


def test_the_solved_layer_is_validated_but_not_trained_from(tmp_path):
    def last_layers(validated):
        class Spy(Callback):
            order, trained, shown = 60, (), ()

            def after_train(self):
                self.trained = [*self.trained, self.model[-1].weight.detach().clone()]

            def after_epoch(self):
                self.shown = [*self.shown, self.model[-1].weight.detach().clone()]

        with seeded(0):
            dls, pool, _ = blobs()
            dls.loaders[1] = dls.valid if validated else DataLoader([], bs=1)
            (learn := small_learner(dls, [MixMatch(pool, ema=0.9), spy := Spy()])).fit(2)
        assert torch.equal(learn.model[-1].weight, spy.shown[-1])
        return torch.stack(spy.trained), torch.stack(spy.shown)

    (trained, shown), (trained_unseen, shown_unseen) = last_layers(True), last_layers(False)
    assert torch.equal(trained, trained_unseen) and torch.equal(shown[1], shown_unseen[1])
    assert [torch.equal(trained[0], layers[0]) for layers in (shown, shown_unseen)] == [False, True]


@pytest.mark.parametrize("stopped", [False, True])
def test_a_few_steps_reach_the_teacher_even_without_a_bias(stopped):
    class Stop(Callback):
        def after_step(self):
            if stopped:
                raise CancelFitException

    dls, pool, truth = blobs()
    with seeded(0):
        model = nn.Sequential(nn.Linear(5, 32), nn.ReLU(), nn.BatchNorm1d(32), nn.Linear(32, 2, bias=False))
        Learner(dls, model, PBCLoss([8, 2]), cbs=[MixMatch(pool[truth == 0]), Stop()]).fit(1, 1e-5)
    assert (model.cpu().eval()(pool).argmax(1) == truth).float().mean() > 0.9 and model[-1].bias is None


def test_blends_stand_in_for_a_class_that_a_pool_of_images_lacks():
    def lesson(pool_classes):
        with seeded(0):
            labels = torch.tensor([0] * 8 + [1] * 2)
            images, pool = (torch.randn(len(y), 3, 8, 8) + 3 * y.view(-1, 1, 1, 1) for y in (labels, pool_classes))
            dls = DataLoaders(*[DataLoader(list(zip(images, labels, strict=True)), bs=8)] * 2)
            (learn := picture_learner(dls, MixMatch(pool), ".")).fit(2)
        return learn.pool_guard.lesson

    assert len(lesson(torch.arange(40) % 2).guesses) == 10
    blends = lesson(torch.zeros(40)).guesses[10:]
    assert len(blends) > 30 and 0.1 < blends.argmax(1).float().mean() < 0.5


def test_guesses_outlast_a_fit_and_a_large_pool_is_read_only_as_far_as_it_is_used(monkeypatch):
    monkeypatch.setattr(survey, "_MOST_ROWS", 20)
    dls, pool, truth = blobs(n_pool=5000)
    with seeded(0):
        learn = small_learner(dls, callback := MixMatch(pool, steps=3))
        learn.fit(1)
        first = learn.pool_guard.guesses.clone()
        learn.fit(1)
    seen = first.isfinite().all(1)
    assert seen.sum() == 48 and (first[seen].argmax(1) == truth[seen]).float().mean() > 0.85
    assert torch.equal(learn.pool_guard.guesses[seen], first[seen]) and learn.pool_guard.guesses[~seen].isfinite().any()
    small_learner(dls, callback).fit(1)
    assert callback.pool_guard.guesses.isfinite().all(1).sum() == 48, "another model starts afresh"


@pytest.mark.parametrize(
    ("method", "continuous", "guarded"),
    [(MixMatch, ["size"], True), (MixMatch, ["size"], False), (FixMatch, [], True), (SoftMatch, ["size"], True)],
)
def test_a_tabular_learner(method, continuous, guarded):
    is_large = np.arange(100) % 2 == 1
    rows = pd.DataFrame({"size": is_large + np.linspace(0, 0.3, 100), "colour": np.where(is_large, "red", "blue")})
    known = rows[:20].assign(kind=np.where(is_large[:20], "large", "small"))
    with seeded(0):
        options = {"y_names": "kind", "valid_idx": list(range(10)), "bs": 16}
        dls = TabularDataLoaders.from_df(known, ".", [Categorify, Normalize], ["colour"], continuous, **options)
        callback = method(rows[20:].assign(kind=None), steps=30, guard=guarded)
        learn = tabular_learner(dls, [8], loss_func=PBCLoss.from_dls(dls), cbs=callback)
        learn.fit(1, 0.03)
    assert learn.recorder.values[0][4] == pytest.approx(0.5, abs=0.1), "guessed_large"
    probabilities, truth = learn.get_preds()
    assert torch.equal(probabilities.argmax(1), truth.flatten().long())


@pytest.mark.parametrize("method", [MixMatch, FixMatch])
def test_label_smoothing_is_honoured(method):
    def weights(loss):
        with seeded(0):
            dls, pool, _ = blobs()
            (learn := small_learner(dls, method(pool, steps=3, guard=False), loss=loss)).fit(1, 0.03)
        return learn.model[-1].weight

    expected = weights(nn.CrossEntropyLoss(label_smoothing=0.5))
    assert not torch.allclose(expected, weights(CrossEntropyLossFlat()), atol=1e-3)
    for loss in (
        LabelSmoothingCrossEntropy(0.5),
        LabelSmoothingCrossEntropyFlat(eps=0.5),
        PBCLoss([1, 1], "mean", 0.5),
    ):
        assert torch.allclose(weights(loss), expected)


def picture_learner(dls, callback, path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 2))
    return Learner(dls, model, PBCLoss.from_dls(dls), cbs=callback, path=path)


def stock_loaders(phantoms):
    options = {"item_tfms": Resize(32), "bs": 12, "num_workers": 0}
    return ImageDataLoaders.from_folder(phantoms.root, "labelled", "test", **options)


@pytest.mark.parametrize(("loaders", "guarded"), [(image_loaders, True), (stock_loaders, False)])
def test_unreadable_files_are_named_and_skipped(loaders, guarded, phantoms, tmp_path, capsys):
    shutil.copy(phantoms.pool[0], cut := tmp_path / "cut.png")
    cut.write_bytes(cut.read_bytes()[:200])
    (tmp_path / "empty.jpg").touch()
    broken = [cut, tmp_path / "empty.jpg", tmp_path / "lost.png"]
    learn = picture_learner(loaders(phantoms), MixMatch([*broken, *phantoms.pool], guard=guarded), tmp_path)
    learn.fit(2)
    said = capsys.readouterr().err
    assert learn.mix_match.steps_taken == 6 and [said.count(f"{file}") > 0 for file in broken] == [True] * 3
    assert said.count("3 unreadable") == 1
    with pytest.raises(InputError, match="No unlabelled item can be read"):
        picture_learner(loaders(phantoms), MixMatch(broken), tmp_path).fit(1)


LOAD_BOTH = """
import sys
from fastai.learner import load_learner
sys.modules["ssdl_fastai"] = None
plain = load_learner(sys.argv[1]).predict(sys.argv[3])
del sys.modules["ssdl_fastai"]
whole = load_learner(sys.argv[2]).predict(sys.argv[3])
print(" ", plain[2][0].item(), whole[2][0].item())
"""


def test_exports_hold_no_name_or_pixel_and_a_plain_one_loads_without_this_package(phantoms, tmp_path, python):
    class Stop(Callback):
        def before_validate(self):
            raise KeyboardInterrupt

    plain = picture_learner(stock_loaders(phantoms), MixMatch(phantoms.pool, ema=0.9), tmp_path)
    plain.fit(1)
    callbacks, loss, plain_file = list(plain.cbs), plain.loss_func, export_plain(plain, "plain.pkl")
    assert list(plain.cbs) == callbacks and plain.loss_func is loss

    whole = picture_learner(image_loaders(phantoms, valid=[0]), [MixMatch(phantoms.pool, ema=0.9), GradCAM()], tmp_path)
    whole.fit(1)
    with pytest.raises(KeyboardInterrupt):
        whole.fit(1, cbs=Stop())
    whole.export(whole_file := tmp_path / "whole.pkl")
    assert b"north-" not in whole_file.read_bytes()
    stored = sum(part.file_size for part in zipfile.ZipFile(whole_file).infolist() if "/data/" in part.filename)
    assert stored < sum(value.nbytes for value in whole.model.state_dict().values()) + 32 * 32 * 3

    loaded = map(float, python(LOAD_BOTH, plain_file, whole_file, phantoms.pool[0]).split()[-2:])
    for learn, probability in zip((plain, whole), loaded, strict=True):
        assert probability == pytest.approx(learn.predict(phantoms.pool[0])[2][0].item(), abs=1e-3)
        learn.fit(1)
        assert learn.train_iter == 2

    with pytest.raises(InputError, match="in place of XRayBlock"):
        export_plain(whole, "other.pkl")
    assert not (tmp_path / "other.pkl").exists()


@pytest.mark.parametrize("method", [MixMatch, FixMatch])
def test_a_loaded_learner_takes_a_new_pool(method, phantoms, tmp_path):
    picture_learner(stock_loaders(phantoms), MixMatch(phantoms.pool), tmp_path).export()
    loaded = load_learner(tmp_path / "export.pkl")
    loaded.dls = stock_loaders(phantoms)
    loaded.fit(1, cbs=(callback := method(phantoms.pool)))
    assert callback.steps_taken == 2 and loaded.recorder.metric_names.count("labelled_loss") == 1
