"""What the server gives, and to whom."""

import json

import numpy as np
import pytest
from PIL import Image
from starlette.testclient import TestClient
from test_images import dicom, saved

from ssdl_fastai.label.advice import Advice, Choice, Doubted
from ssdl_fastai.label.server import loopback_socket, make_app
from ssdl_fastai.pixels.depth import read_deep
from ssdl_fastai.pixels.images import UnreadableImage, read_image


@pytest.fixture
def session(sit):
    return sit().session


@pytest.fixture
def client(session):
    app = make_app(session, lambda check: {})
    return TestClient(app, f"http://127.0.0.1:8000/{app.token}/")


def first(client):
    return client.get("state").json()["state"]["queue"][0]["id"]


def test_it_listens_on_the_loopback():
    with loopback_socket() as listener:
        assert listener.getsockname()[0] == "127.0.0.1"


def test_every_route_needs_the_token_the_host_and_the_origin(client, session):
    id_ = first(client)
    for route in client.app.app.routes:
        method, path = "POST" if "POST" in route.methods else "GET", route.path.format(id=id_)
        body = {"json": {"id": id_, "answer": [0]}}
        refused = [
            client.request(method, f"http://127.0.0.1:8000{start}{path}", **body)
            for start in ("", "/" + "0" * 32, "/é")
        ]
        for header in ({"host": "127.0.0.1.example"}, {"origin": "http://site.example"}, {"origin": "null"}):
            refused.append(client.request(method, path, headers=header, **body))
        assert {reply.status_code for reply in refused} == {403}
        assert not any(client.app.token in reply.text for reply in refused)
    assert not session.answers.given and not session.is_over.is_set()


def test_nothing_is_cached_framed_or_referred(client):
    for path in ("", "page.js", "state", f"images/{first(client)}", "missing"):
        headers = client.get(path).headers
        assert (headers["cache-control"], headers["referrer-policy"]) == ("no-store", "no-referrer")
        assert "default-src 'none'" in (policy := headers["content-security-policy"]) and "unsafe" not in policy


def test_images_are_served_by_id_alone(client, session):
    file = session.view.files.get(id_ := first(client))
    assert client.get(f"images/{id_}").content == Image.open(file).tobytes()
    for path in (f"images/{file.name}", f"images/{file}", "images/0", "%2e%2e/server.py", "labels.csv"):
        assert client.get(path).status_code == 404


@pytest.mark.parametrize(
    ("answer", "status"), [([2], 400), ([-1], 400), ([0, 1], 400), ([], 400), ("0", 400), ([0] * 9999, 413)]
)
def test_an_answer_that_was_not_offered_is_refused(client, session, answer, status):
    assert client.post("answer", json={"id": first(client), "answer": answer}).status_code == status
    assert not session.answers.given


def test_the_guess_comes_only_with_the_answer(client, session):
    pool = session.worklist.pool
    doubts = [Doubted(file, (0,), 0, 1) for file in pool]
    session.take(Advice(choice=Choice(pool, dict.fromkeys(pool, (0.1234, 0.8766)), doubts)))
    id_ = first(client)
    before = [client.get(path) for path in ("state", "history", f"images/{id_}")]
    assert not any("8766" in f"{reply.text}{reply.headers}" or "likelier" in reply.text for reply in before)
    reply = client.post("answer", json={"id": id_, "answer": [0]})
    assert reply.json()["guess"] == [0.1234, 0.8766] and reply.text.count("8766") == 1
    assert [doubt["id"] for doubt in reply.json()["state"]["doubts"]] == [id_]
    assert not client.post("undo", json={"id": id_}).json()["state"]["doubts"]
    assert client.post("answer", json={"id": id_}).json()["guess"] is None


def test_an_unreadable_file_leaves_the_queue_with_its_reason(client, session):
    session.view.files.get(id_ := first(client)).write_text("broken")
    reply = client.get(f"images/{id_}")
    assert reply.status_code == 422 and "not an image" in reply.json()["error"]
    assert first(client) != id_


def shown(deep):
    return np.interp(deep.levels, np.linspace(deep.low, deep.high, len(deep.curve)), deep.curve)


def test_a_dicom_file_is_sent_in_its_own_units_and_without_its_header(client, session):
    units = np.arange(-1000, 3096).reshape(64, 64)
    tags = {
        "RescaleIntercept": -1000,
        "RescaleSlope": 1,
        "WindowCenter": 40,
        "WindowWidth": 400,
        "PatientName": "Secret",
    }
    saved(dicom((units + 1000).astype(np.uint16), "MONOCHROME1", **tags))(session.view.files.get(id_ := first(client)))
    about = json.loads((reply := client.get(f"images/{id_}")).headers["x-image"])
    sent = about["offset"] + about["step"] * np.frombuffer(reply.content, "<u2").reshape(about["levels"]["shape"])
    assert np.array_equal(sent.round(), units)
    assert about["step"] * (about["high"] - about["low"]) == pytest.approx(400, abs=3)
    assert (about["curve"][0], about["curve"][-1]) == (255, 0)
    assert "Secret" not in f"{reply.headers}{reply.text}"


@pytest.mark.parametrize(
    "pixels", [np.zeros((9, 9), np.uint16), np.eye(9, dtype=np.uint16) * 999, np.eye(9, dtype=np.float32)]
)
def test_a_flat_deep_image_is_shown(pixels, tmp_path):
    Image.fromarray(pixels).save(path := tmp_path / "flat.tif")
    assert np.abs(shown(read_deep(path, 64)) - np.asarray(read_image(path))).max() < 1


def test_a_large_image_is_reduced_and_says_so(tmp_path):
    Image.fromarray(np.arange(6000, dtype=np.uint16).reshape(60, 100)).save(path := tmp_path / "large.png")
    small, whole = read_deep(path, 50), read_deep(path, 100)
    assert (small.levels.shape, small.is_reduced, whole.levels.shape, whole.is_reduced) == (
        (30, 50),
        True,
        (60, 100),
        False,
    )
    assert len(np.unique(whole.levels)) == 6000


def test_the_reader_sees_what_the_network_sees_in_every_file_form(shared):
    errors = {}
    for path in filter(lambda path: path.is_file(), (shared / "image-files").rglob("*")):
        try:
            plain = np.asarray(read_image(path))
        except UnreadableImage:
            with pytest.raises(UnreadableImage):
                read_deep(path, 8192)
        else:
            errors[path.name] = np.quantile(np.abs(shown(read_deep(path, 8192)) - plain), 0.999)
    assert len(errors) > 30 and not {name: error for name, error in errors.items() if error > 2}
