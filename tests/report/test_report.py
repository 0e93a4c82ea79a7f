import base64
import html
import io
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from PIL import Image
from pydicom import dcmread, examples
from scipy.special import softmax

from ssdl_fastai.callback.overlays import border_shares
from ssdl_fastai.head.metrics import expected_calibration_error, paired_gain
from ssdl_fastai.ood.filter import FilterScores
from ssdl_fastai.report.data import ExplainedCase, HeldOut, ReportData, cases_to_explain
from ssdl_fastai.report.page import render_report, write_report
from ssdl_fastai.report.verdict import verdict

HOSTILE = ["<script>alert(1)</script>", "$x$ {{ 7*7 }}", '"><img src=x onerror=alert(1)>', "=SUM(A1)&amp;"]


def finding(check, severity="warning", message="Something to know.", files=()):
    return SimpleNamespace(check=check, severity=severity, message=message, files=list(files))


def made_up(files, classes=("normal", "opacity"), n=120, skill=4.0, baseline=1.0):
    """A run with every section filled in."""
    rng, k = np.random.default_rng(0), len(classes)
    truth, files = np.arange(n) % k, [files[row % len(files)] for row in range(n)]
    noise = rng.normal(0, 1.5, (n, k))
    final, labelled_only = (softmax(level * np.eye(k)[truth] + noise, 1) for level in (skill, baseline))
    losses = {name: 0.7 ** np.arange(10) * top for name, top in (("train_loss", 0.8), ("labelled_loss", 0.6))}
    scores = np.exp(rng.normal(0, 0.4, n) + 2.5 * (np.arange(n) % 7 == 0))
    scores[1] = np.nan
    heat = np.outer(np.hanning(64), np.hanning(64))
    return ReportData(
        classes,
        [16] + [4] * (k - 1),
        pool_size=n,
        pool_used=int((scores <= 4).sum()),
        pool_mix=np.full(k, 1 / k),
        test=HeldOut(files, truth, final, labelled_only, [f"secret-{row}" for row in range(n)], 2, {"duplicates": 3}),
        history=pd.DataFrame(losses | {f"guessed_{name}": rng.uniform(0.8, 1.2, 10) / k for name in classes}),
        filter=FilterScores(files, scores, 4.0),
        unreadable=["Cannot read a.png: the file is empty."],
        findings=[finding("pool_distance", "info", files=files)],
        cases=[
            ExplainedCase(files[row], heat, truth[row], final[row].argmax(), final[row].max())
            for row in cases_to_explain(truth, final)
        ],
        label_next=files,
        settings={"backbone": "resnet18", "route": "frozen", "size": 64, "views": ("identity", "mirror")},
        versions={"torch": "2.0"},
    )


def parsed(data):
    page = render_report(data)
    assert not re.search(r"\b(nan|inf)\b", re.sub(r'src="data:[^"]*"', "", page))
    return BeautifulSoup(page, "html.parser")


def answers(data):
    return {statement.topic: statement for statement in verdict(data)}


def test_the_page_has_every_section_and_no_outside_reference(phantoms):
    page = parsed(made_up(phantoms.pool))
    sections = ["verdict", "results", "use", "audit", "training", "filter", "maps", "next", "methods"]
    assert [section["id"] for section in page("section")] == sections
    assert len(page("svg")) == 5 and len(page("img")) == 18
    assert "not a medical device" in page.text and "44% of the area" in page.text and "duplicates: 3" in page.text
    assert page.find("meta", {"http-equiv": "Content-Security-Policy"})["content"].startswith("default-src 'none'")
    assert not page(["script", "link", "a", "iframe", "object", "form"]) and not page(href=True)
    assert all(tag["src"].startswith("data:image/jpeg") for tag in page(src=True))
    assert not re.search(r"https?:|url\(|@import|secret-", str(page)) and str(phantoms.root) not in str(page)


def test_right_never_means_correct(phantoms):
    data = made_up(phantoms.pool, skill=1.5)
    for page in map(parsed, (data, replace(data, test=None))):
        assert not re.search(r"\bright\b", page.body.text, re.I)
        assert "Correct: " in page.text and "Mistaken: " in page.text


def test_each_map_has_its_plain_image_beside_it(phantoms):
    data = made_up(phantoms.pool)
    source = parsed(data).select("#maps figure img")[0]["src"]
    plain, mapped = np.hsplit(np.asarray(Image.open(io.BytesIO(base64.b64decode(source.split(",")[1]))), float), 2)
    original = np.asarray(Image.open(data.cases[0].file).convert("RGB"))
    assert abs(plain - original).mean() < 5 < abs(mapped - original).mean()


def test_a_run_without_epochs_has_no_curves(phantoms):
    data = made_up(phantoms.pool)
    for history in (pd.DataFrame(), data.history[:0], data.history[:1]):
        assert not parsed(replace(data, history=history)).select("#training svg")


def test_the_confusion_matrix_has_the_true_class_down(phantoms):
    test = HeldOut([], np.array([0, 0, 0, 1]), np.eye(2)[[0, 1, 1, 1]])
    page = parsed(ReportData(["a", "b"], [2, 2], test=test))
    assert [cell.text for cell in page.select(".confusion td")] == ["1", "2", "0", "1"]


@pytest.mark.parametrize("classes", [HOSTILE, HOSTILE[:2]])
def test_names_stay_text(tmp_path, classes):
    files = [tmp_path / name.replace("/", "") for name in [*HOSTILE, "bad\udcff\x1b[2J.png"]]
    data = made_up(files, classes)
    data.findings = [finding(name, "error", name, files) for name in HOSTILE]
    data.warnings = data.unreadable = [*HOSTILE, str(files[-1])]
    data.settings = data.versions = {name: name for name in HOSTILE}
    data.test.left_out = dict.fromkeys(HOSTILE, 1)
    report = write_report(data, tmp_path / "report.html")
    page = BeautifulSoup(report.path.read_text(encoding="utf-8"), "html.parser")
    assert not page("script") and page("img") == page.select(".key img") and not page(onerror=True)
    assert all(name in page.select("#training .legend")[-1].text for name in classes)
    assert all(line.isprintable() for line in report.verdict)
    (frame,) = BeautifulSoup(report._repr_html_(), "html.parser")(True)
    assert not frame["sandbox"] and frame.has_attr("sandbox")
    assert html.unescape(re.search('srcdoc="(.*)"', report._repr_html_(), re.S)[1]) == report.page


def test_thumbnails_carry_no_metadata(tmp_path):
    dataset = dcmread(examples.get_path("ct"))
    dataset.PatientName = dataset.PatientID = "Confidential"
    dataset.save_as(tmp_path / "a.dcm")
    (exif := Image.Exif())[270] = "Confidential"
    Image.new("RGB", (600, 300)).save(tmp_path / "b.jpg", comment="Confidential", exif=exif)
    page = parsed(made_up([tmp_path / "a.dcm", tmp_path / "b.jpg"]))
    pictures = [base64.b64decode(image["src"].split(",")[1]) for image in page("img")]
    assert len(pictures) == 18 and b"Confidential" not in b"".join(pictures) + page.encode()


@pytest.mark.parametrize(("n_classes", "n_images"), [(10, 20_000), (200, 1000)])
def test_a_large_run_makes_a_small_page(phantoms, n_classes, n_images):
    data = made_up(phantoms.pool, [f"{number} {'long' * 500}" for number in range(n_classes)], n=n_images)
    files = [f"{'deep/' * 50}{number}.png" for number in range(20_000)]
    data.findings, data.unreadable = [finding("duplicates", message="word " * 5000, files=files)] * 500, files
    page = render_report(data)
    assert len(page) < 300_000 and "And 19,990 more files" in page and "And 470 more findings" in page


def test_without_a_test_set_it_claims_nothing(phantoms):
    data = replace(made_up(phantoms.pool), test=None)
    assert [statement.tone for statement in verdict(data)[:4]] == ["unknown"] * 4
    text = parsed(data).text
    assert "It cannot show" in text and "correct answers prove nothing" in text and "ROC" not in text


def test_degenerate_runs_still_get_a_page(phantoms):
    data = made_up(phantoms.pool)
    assert "There was no audit" in parsed(ReportData(["a", "b"], [1, 1])).text
    emptied = HeldOut([], np.empty(0, int), np.empty((0, 2)), np.empty((0, 2)), left_out={"shared patient": 9})
    assert "shared patient: 9" in parsed(replace(data, test=emptied)).text
    one_class = replace(data, test=HeldOut([], np.zeros(40, int), np.eye(2)[[0] * 40], np.eye(2)[[1] * 40]))
    assert [statement.tone for statement in verdict(one_class)[:4]] == ["unknown", "unknown", "caution", "unknown"]
    parsed(one_class)
    parsed(replace(data, history=data.history[:1].assign(unlabelled_loss=np.nan), prior=np.array([0.9, 0.1])))
    parsed(replace(data, cases=[ExplainedCase(phantoms.pool[0], np.zeros((8, 8)), 0, 1, 0.5)]))
    for scores, threshold in (([np.nan], 1), ([0, 0], np.inf), ([1, 1.01], 0), ([], 1)):
        parsed(replace(data, filter=FilterScores(phantoms.pool, np.array(scores, float), threshold)))


def test_the_verdict_follows_the_evidence(phantoms):
    helped = "Did the unlabelled images help"
    good = made_up(phantoms.pool)
    assert answers(good)["Verdict"].tone == "good" and answers(good)[helped].text.startswith("Yes")
    assert answers(made_up(phantoms.pool, baseline=3.9))[helped].text.startswith("Cannot tell")
    assert answers(made_up(phantoms.pool, skill=1, baseline=4))[helped].text.startswith("No, they did harm")
    assert answers(made_up(phantoms.pool, skill=0))["Verdict"].tone == "bad"
    assert answers(made_up(phantoms.pool, n=12, skill=9))["Verdict"].tone == "caution"
    assert answers(replace(good, warnings=["Training collapsed."]))["Verdict"].tone == "caution"
    assert answers(replace(good, findings=[finding("shortcut", "info")]))["Verdict"].tone == "good"
    tempered = answers(replace(good, findings=[finding("shortcut")]))
    assert tempered["Verdict"].tone == "bad" and "no evidence of diagnosis" in tempered["How good"].text


@pytest.mark.parametrize(
    ("patients", "images_each", "classes", "better", "worse"),
    [(20, 1, 2, 0.1, 0.1), (60, 1, 2, 0.15, 0.02), (12, 5, 2, 0.2, 0.2), (30, 4, 3, 0.3, 0.05), (50, 1, 10, 0.3, 0.1)],
)
def test_the_paired_interval_covers_the_true_gain(patients, images_each, classes, better, worse):
    rng, covered = np.random.default_rng(0), []
    owner = np.repeat(np.arange(patients), images_each)
    truth, ids = owner % classes, [f"p{number}" for number in owner]
    for _ in range(400):
        change = rng.choice([1, -1, 0], patients, p=[better, worse, 1 - better - worse])[owner]
        first, second = (np.eye(classes)[(truth + (change == wrong)) % classes] for wrong in (-1, 1))
        _, low, high = paired_gain(truth, first, second, ids)
        covered.append(low <= better - worse <= high)
    assert np.mean(covered) >= 0.93


def test_calibration_error_by_hand():
    truth, probabilities = np.array([0, 1, 1, 1]), np.array([[1, 0], [0.95, 0.05], [0.4, 0.6], [0.45, 0.55]])
    assert expected_calibration_error(truth, probabilities) == pytest.approx((0.475 + 0.425) / 2)
    assert expected_calibration_error(truth, probabilities, bins=1) == pytest.approx(0.025)
    assert expected_calibration_error(truth, probabilities, 1, np.array([3, 1, 1, 1])) == pytest.approx(0.85 - 5 / 6)


def test_heat_on_the_border():
    heat = np.zeros((32, 32))
    heat[0, 0], heat[16, 16] = 1, 0.25
    assert border_shares(heat) == pytest.approx((0.8, 0.4375))


def test_the_verdict_names_what_the_warnings_are_about():
    findings = [finding("shortcut"), finding("shortcut"), finding("duplicates"), finding("test_size")]
    text = answers(ReportData(["a", "b"], [1, 1], findings=findings))["What the audit found"].text
    assert text.startswith("4 warnings, about a shortcut, duplicates and the size of the test set.")
