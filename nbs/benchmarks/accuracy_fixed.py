"""The recipes and their peers on the fixed splits, through the code that `train` runs."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from accuracy_tools import Cells, fixed_splits, logistic, roles, scores, shared, tasks
from PIL import Image, ImageOps
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from sklearn.semi_supervised import LabelSpreading
from speed_tools import command

from ssdl_fastai.all import BackboneSpec, embed, get_recipe
from ssdl_fastai.core.presets import DEFAULT_BACKBONE
from ssdl_fastai.encoder.embeddings import Embedder, frozen_encoder
from ssdl_fastai.workflow.fitting import fit
from ssdl_fastai.workflow.inference import classify_files

PNEUMONIA_TASKS = ["pneumonia-10", "pneumonia-20", "pneumonia-rare-20", "pneumonia-dirty-20", "pneumonia3-30"]


def scored(split: pd.DataFrame, seed: int, recipe: str = "default", **settings: Any) -> dict[str, float]:
    labelled, pool, test = roles(split)
    fitted = fit(labelled, pool["file"].tolist(), get_recipe(recipe, **settings), seed, tells_unfamiliar=False)
    return scores(test, classify_files(fitted.classifier, test["file"].tolist()).probabilities)


def with_labels(split: pd.DataFrame, files: Any) -> pd.DataFrame:
    "The split, with the true labels of those `files` of its pool that are not foreign."
    is_given = split["file"].isin(files) & (split["label"] != "foreign")
    return split.assign(role=split["role"].mask(is_given, "labelled"))


def fixed() -> Cells:
    def measure(task: str) -> Iterator[dict[str, Any]]:
        for seed, split in fixed_splits(task).items():
            yield {"seed": seed, "arm": "default"} | scored(split, seed)
            yield {"seed": seed, "arm": "labels alone"} | scored(split, seed, method="supervised-weighted")
            everything = with_labels(split, roles(split)[1]["file"])
            yield {"seed": seed, "arm": "pool labelled too"} | scored(everything, seed, method="supervised-weighted")

    for task in tasks("wide", "cxr"):
        yield task, partial(measure, task)


def accurate() -> Cells:
    def measure(task: str, seed: int) -> Iterator[dict[str, Any]]:
        yield {"task": task, "seed": seed} | scored(fixed_splits(task)[seed], seed, "accurate")

    for seed in range(10):
        for task in tasks("wide"):
            yield f"{task}|{seed}", partial(measure, task, seed)


def peers() -> Cells:
    "The script's model on its features (the last class token, at 224 px), and LabelSpreading on ours."

    def class_tokens(table: pd.DataFrame) -> np.ndarray:
        encoder = frozen_encoder(BackboneSpec(DEFAULT_BACKBONE))
        last = Embedder(encoder, parts=["last"]).load(table["file"].tolist()).values[:, 0].numpy()
        return last[:, : last.shape[1] // 2]

    def measure(task: str) -> Iterator[dict[str, Any]]:
        for seed, split in fixed_splits(task).items():
            labelled, pool, test = roles(split)
            script = logistic()
            script.fit(class_tokens(labelled), labelled["label"])
            yield {"seed": seed, "arm": "script"} | scores(test, script.predict_proba(class_tokens(test)))
            known = np.unique(labelled["label"], return_inverse=True)[1]
            spreading = make_pipeline(StandardScaler(), Normalizer(), LabelSpreading("knn", alpha=0.8, max_iter=100))
            spreading.fit(embed([*labelled["file"], *pool["file"]]), [*known, *[-1] * len(pool)])
            votes = np.nan_to_num(spreading.predict_proba(embed(test))) / np.bincount(known) + 1e-12  # balanced
            yield {"seed": seed, "arm": "LabelSpreading"} | scores(test, votes / votes.sum(1, keepdims=True))

    for task in tasks("wide"):
        yield task, partial(measure, task)


CHANGES = {
    "none": lambda image: image,
    "tilt of 10°": lambda image: image.rotate(10, Image.Resampling.BICUBIC),
    "border": lambda image: ImageOps.expand(image, image.width // 12),
    "collimation": lambda image: ImageOps.expand(ImageOps.crop(image, image.width // 10), image.width // 10),
    "gamma of 1.5": lambda image: image.point(lambda grey: 255 * (grey / 255) ** 1.5),
    "inverted": ImageOps.invert,
}


def changes() -> Cells:
    "Thirty test films, changed in everyday ways, under the models of three splits with and without consistency."

    def measure(task: str) -> Iterator[dict[str, Any]]:
        splits = fixed_splits(task)
        trained_on = {file for seed in range(3) for file in splits[seed].query("role != 'test'")["file"]}
        films = pd.concat(splits.values()).drop_duplicates("file")
        films = films[~films["file"].isin(trained_on)].groupby("label").head(15)
        with TemporaryDirectory() as folder:
            files = {name: [Path(folder, f"{name}{row}.png") for row in range(len(films))] for name in CHANGES}
            for name, change in CHANGES.items():
                for source, file in zip(films["file"], files[name], strict=True):
                    change(Image.open(source).convert("L")).save(file)
            for seed, gamma in [(seed, gamma) for seed in range(3) for gamma in (get_recipe().gamma, 0)]:
                labelled, pool, _ = roles(splits[seed])
                model = fit(labelled, pool["file"].tolist(), get_recipe(gamma=gamma), seed).classifier
                found = {name: classify_files(model, files[name]) for name in CHANGES}
                for name, answers in found.items():
                    differs = answers.probabilities.argmax(1) != found["none"].probabilities.argmax(1)
                    unfamiliar = answers.unfamiliar
                    row = {"seed": seed, "consistency": bool(gamma), "change": name, "flagged": unfamiliar.mean()}
                    yield row | {"changed": differs.mean(), "changed_unflagged": (differs & ~unfamiliar).mean()}

    for task in ("pneumonia-20", "effusion-even"):
        yield task, partial(measure, task)


def usb() -> Cells:
    "USB's best imbalanced method, FixMatch with ABC, as its runner sets it: ResNet-18 at 128 px, for 200 steps."

    def measure(task: str, seed: int) -> Iterator[dict[str, Any]]:
        scripts = [Path(__file__).with_name("speed_clock.py"), shared() / "peers" / "usb.py"]
        report = command(sys.executable, *scripts, "fixmatch", "--imb", "abc", "--task", task, "--seed", seed)
        yield {"task": task, "seed": seed, "usb": json.loads(report.splitlines()[-2])["test_balanced_accuracy"]}

    for seed in range(2):
        for task in PNEUMONIA_TASKS:
            yield f"{task}|{seed}", partial(measure, task, seed)
