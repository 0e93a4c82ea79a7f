import hashlib
import io
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from ssdl_fastai.all import InputError, download_data, read_image, read_labels
from ssdl_fastai.data import downloads


@pytest.fixture
def mirror(phantoms):
    """A loopback server. `cuts` says how often a path breaks off halfway."""
    pixels = np.stack([np.asarray(read_image(file)) for file in phantoms.pool[:2]])
    arrays = {
        f"{part}_{name}": value
        for part in ("train", "val", "test")
        for name, value in (("images", pixels), ("labels", [[0], [1]]))
    }
    np.savez(archive := io.BytesIO(), **arrays)
    files = {
        "/a%20b.png": phantoms.pool[0].read_bytes(),
        "/c.png": phantoms.pool[1].read_bytes(),
        "/set.npz?download=1": archive.getvalue(),
    }
    requests, cuts = Counter(), Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests[self.path] += 1
            content = files[self.path]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if requests[self.path] <= cuts[self.path] else content)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        catalogue = pd.DataFrame(
            {
                "url": [f"http://127.0.0.1:{server.server_port}{path}" for path in files],
                "hash": [hashlib.sha256(content).hexdigest() for content in files.values()],
                "source": ["cohen", "hannover", "kermany"],
                "label": ["covid", "covid", ""],
                "patient": ["cohen-007", "hannover-1", ""],
            }
        )
        yield SimpleNamespace(catalogue=catalogue, files=files, requests=requests, cuts=cuts)
        server.shutdown()


def test_data_sets_share_a_folder_with_a_table_and_credits(mirror, tmp_path, ssdl, monkeypatch):
    monkeypatch.setattr(downloads, "public_catalogue", lambda: mirror.catalogue)
    assert ssdl("data", "covid", "--out", tmp_path).out == f"{tmp_path / 'index.csv'}\n"
    assert "Kermany" not in (tmp_path / "CREDITS.md").read_text()
    table = read_labels(download_data("all", tmp_path))
    assert table["label"].value_counts().to_dict() == {"covid": 2, "normal": 3, "pneumonia": 3}
    assert table.iloc[0].tolist() == [tmp_path / "images/cohen/covid/a b.png", "covid", "cohen-007", "cohen"]
    assert read_image(table["file"].iloc[-1]) == read_image(table["file"][1])
    assert all(word in (tmp_path / "CREDITS.md").read_text() for word in ("Cohen", "CC BY 3.0", "Kermany"))
    assert set(mirror.requests.values()) == {1}


def test_a_cut_connection_is_retried_and_then_resumed(mirror, tmp_path):
    mirror.cuts.update({"/a%20b.png": 1, "/c.png": 2})
    with pytest.raises(InputError, match=r"c\.png: the download failed"):
        download_data("covid", tmp_path, mirror.catalogue)
    assert [file.name for file in tmp_path.glob("images/*/*/*")] == ["a b.png"]
    assert len(read_labels(download_data("covid", tmp_path, mirror.catalogue))) == 2
    assert mirror.requests["/a%20b.png"] == 2


def test_a_wrong_checksum_leaves_no_file(mirror, tmp_path):
    mirror.files["/c.png"] += b"tampered"
    with pytest.raises(InputError, match=r"c\.png: the checksum is wrong"):
        download_data("covid", tmp_path, mirror.catalogue)
    assert not list(tmp_path.glob("images/hannover/*/*"))
    assert len(read_labels(tmp_path / "index.csv")) == 1


def test_someone_elses_index_is_not_overwritten(mirror, tmp_path):
    (tmp_path / "index.csv").write_text("mine")
    with pytest.raises(InputError, match="not a file that ssdl wrote"):
        download_data("covid", tmp_path, mirror.catalogue)
