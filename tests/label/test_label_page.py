"""The page, in Chromium, by keyboard."""

import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
from test_images import dicom, saved

from ssdl_fastai.label.advice import Advice, Choice, Doubted
from ssdl_fastai.label.server import loopback_socket, make_app, serving

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=120_000)  # never reached by a page that works, however busy the machine
SEEN = 400  # ms, after which the page takes an image to have been seen


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        yield browser


class Reader:
    """A tab whose clock moves only when the reader looks, so that no test depends on the machine's speed."""

    def __init__(self, context, address):
        self.page, self.faults, self.asked = context.new_page(), [], []
        self.page.set_default_timeout(120_000)
        self.page.add_init_script("window.now = 0; performance.now = () => window.now")
        self.page.on("pageerror", self.faults.append)
        self.page.on("console", lambda message: "Policy" in message.text and self.faults.append(message.text))
        self.page.on("request", lambda request: self.asked.append(request.url))
        self.page.goto(address)

    def __getitem__(self, id_):
        return self.page.locator(f"#{id_}")

    def look(self):
        """Wait for an image, take time over it, and return its name."""
        expect(self["picture"]).to_be_visible()
        self.page.evaluate("new Promise(requestAnimationFrame)")
        self.page.evaluate(f"window.now += {SEEN}")
        return self["name"].text_content()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def turn(self, *keys):
        """Press keys that lead to another image, and return the name of the one that they were for."""
        name, id_ = self.look(), self["picture"].get_attribute("data-id")
        self.press(*keys)
        expect(self["picture"]).not_to_have_attribute("data-id", id_)
        return name

    def greys(self):
        """The top row of the picture."""
        script = "canvas => canvas.getContext('2d').getImageData(0, 0, canvas.width, 1).data.join()"
        self.look()
        return np.array(self["picture canvas"].evaluate(script).split(",")[::4], int)


@pytest.fixture
def tab(browser):
    """Open an address, or the page of a session that is served here."""
    readers = []
    with ExitStack() as stack:
        context = browser.new_context(viewport={"width": 800, "height": 500})

        def tab(address):
            if not isinstance(address, str):
                app = make_app(address, lambda check: {"command": "", "notes": [], "obstacles": []})
                address = f"{stack.enter_context(serving(app, loopback_socket()))}/{app.ticket}"
            readers.append(Reader(context, address))
            return readers[-1]

        yield tab
        context.close()
    for reader in readers:
        assert not reader.faults
        assert len({url.split("/")[2] for url in reader.asked}) == 1


def labels(sheet):
    return {file.split("/")[-1]: label for file, label in pd.read_csv(sheet)[["file", "label"]].to_numpy()}


def test_from_a_folder_to_a_model_through_a_kill(tab, images, tmp_path, ssdl):
    def start(*options):
        recipe = shlex.split("--backbone test_resnet --weights none --set size=32 --set filter=none")
        code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # a background job ignores it
        command = [sys.executable, "-c", f"{code}; from ssdl_fastai.cli import program; program()", "label", "images"]
        command += ["--csv", "labels.csv", "--no-browser", *recipe, *options]
        process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        processes.enter_context(process)
        processes.callback(process.kill)
        return process, process.stdout.readline().strip()

    def answer(reader, n):
        for _ in range(n):
            is_sick = int((name := reader.look())[1:3]) % 2
            given[name] = ["normal", "opacity"][is_sick]
            reader.turn("12"[is_sick])

    given = {}
    with ExitStack() as processes:
        process, address = start(
            "--classes", "normal,opacity,mass", "--test-size", "3", "--patient-pattern", r"(p\d+)_"
        )
        expect((reader := tab(address))["badge"]).to_have_text("Test set")
        answer(reader, 9)
        expect(reader["settled"]).to_have_text("too early to tell")
        expect(reader["embedded"]).to_be_empty()
        answer(reader, 5)
        process.kill()
        _, errors = process.communicate(timeout=120)  # it ends once the model's process has let go of the pipes
        assert address.split("/")[3] not in errors
        assert labels(tmp_path / "labels.csv") | labels(tmp_path / "labels-test.csv") == given
        assert "model" in set(pd.read_csv(tmp_path / "labels.csv")["chosen_by"])
        unanswered = reader.look()
        reader.press("1")
        expect(reader["troubles"]).to_contain_text("does not answer")
        assert reader.look() == unanswered

        process, address = start()
        reader = tab(address)
        assert reader.look() not in given
        expect(reader["totals"]).to_have_text("11 images labelled for training")
        expect(reader["answers bdi"]).to_have_text(["normal", "opacity", "mass"])
        process.send_signal(signal.SIGINT)
        command, errors = process.communicate(timeout=120)
        assert process.returncode == 0 and "Traceback" not in errors and "Warning" not in errors

    done = ssdl(*shlex.split(command)[1:])
    assert done.status == 0, done.err
    used, tested = (set(labels(tmp_path / "labels-run" / name)) for name in ("used-images.csv", "used-test.csv"))
    assert len(tested) == 3 and len(used) == 34 and {name[:3] for name in used}.isdisjoint(name[:3] for name in tested)


def test_keys_that_were_not_meant_for_an_image_do_not_label_it(tab, sit):
    reader = tab(session := sit().session)
    reader.look()
    reader.page.keyboard.down("1")
    expect(reader["totals"]).to_contain_text("1 image")
    reader.press("2")
    second = reader.look()
    reader.page.keyboard.down("1")  # held, so it repeats
    reader.page.keyboard.up("1")
    reader.press("Control+1")
    assert reader.turn("2") == second
    assert list(session.answers.given.values()) == [(0,), (1,)]


def test_going_back_and_a_second_tab(tab, sit):
    session = sit().session
    session.take(Advice(choice=Choice(guesses=dict.fromkeys(session.worklist.pool, (0.25, 0.75)))))
    other = tab((reader := tab(session)).page.url)
    assert other.look() == reader.look() and "75%" not in reader.page.content()
    first = reader.turn("1")
    expect(reader["last-guess"]).to_contain_text("75%")
    other.press("2")
    expect(other["message"]).to_contain_text("answered elsewhere")
    other.page.close()

    second = reader.turn("s")
    reader.turn("u")
    assert reader.turn("2") == second
    third = reader.look()
    reader.page.reload()
    assert reader.look() == third and labels(session.answers.labels.path) == {first: "normal", second: "opacity"}

    reader.press("l")
    expect(reader["list"]).to_be_visible()
    reader.turn("ArrowDown", "Enter")
    assert reader.turn("2").endswith(first) and reader.turn("p") == third and reader.turn("Escape").endswith(first)
    assert labels(session.answers.labels.path) == {first: "opacity", second: "opacity"}

    session.take(Advice(choice=Choice(doubts=[Doubted(next(iter(session.answers.given)), (1,), 0, 0)])))
    expect(reader["doubts"]).to_contain_text(second)
    reader.turn("d")
    reader.turn("1")
    assert labels(session.answers.labels.path)[second] == "normal"


def test_findings_hostile_names_and_broken_files(tab, sit, images, tmp_path):
    (pool := tmp_path / "odd").mkdir()
    markup = "<img src=x onerror=alert(1)>"
    for number, file in enumerate(sorted(images.iterdir())[:2]):
        shutil.copy(file, pool / f"{markup}{number}.png")
        (pool / f"broken{markup}{number}.png").write_text(str(number))
    reader = tab(session := sit((), pool=pool, findings=[f"{markup} a", "b", "c"]).session)
    assert reader.turn("1", "2", "2", "Shift+Digit3", "Enter").startswith(markup)
    reader.look()
    reader.press("Enter")
    expect(reader["finish"]).to_be_visible()
    assert list(session.answers.given.values()) == [(1, 0, -1), (0, 0, 0)]
    expect(reader["unreadable"]).to_contain_text(f"broken{markup}1.png")
    expect(reader["summary"]).to_contain_text(markup)
    assert reader.page.locator("img").count() == 0
    reader.press("Tab", "Enter")
    assert session.is_over.wait(120)


def test_window_level_and_zoom_on_deep_dicom(tab, sit, tmp_path):
    ramp = np.arange(4096, dtype=np.uint16)
    saved(dicom(np.tile(ramp, (2, 1)), WindowCenter=2048, WindowWidth=1024))(path := tmp_path / "deep.dcm")
    reader = tab(sit(pool=[path]).session)
    assert len(reader.greys()) == 2048
    reader.press("+", "r")
    expect(reader["picture canvas"]).to_have_attribute("width", "4096")
    plain = reader.greys()
    assert np.abs(plain - np.interp(ramp, [1536, 2560], [0, 255])).max() <= 2
    reader.press(*["Shift+ArrowRight"] * 9)
    assert len(set(reader.greys()[plain == 255])) > 50  # what eight bits had clipped
    reader.press(*["Shift+ArrowLeft"] * 26)
    assert len(set(reader.greys()[abs(plain - 128) < 16])) > 100  # shades between those of eight bits
    reader.press("r", "i", "+", "+", "+")
    assert np.abs(255 - reader.greys() - plain).max() <= 1
    assert reader["picture"].bounding_box()["width"] > 1.9 * reader["stage"].bounding_box()["width"]
