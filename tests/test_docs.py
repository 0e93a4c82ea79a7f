"""What can be checked of the docs without building the site."""

import json
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import yaml
from site_links import dead_links

ROOT = Path(__file__).parent.parent
NBS = ROOT / "nbs"
PAGES = [
    page
    for page in NBS.rglob("*")
    if page.suffix in (".md", ".ipynb") and not any(part.startswith(".") for part in page.relative_to(NBS).parts)
]


def prose(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        text = "\n".join("".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "markdown")
    return re.sub(r"(?s)```.*?```|\$\$.*?\$\$", "", text)


def shown(notebook):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return "".join(line for output in outputs for line in output.get("text") or output["data"].get("text/plain", ""))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).strip().lower().replace(" ", "-") for heading in headings}


def test_relative_links_lead_somewhere():
    checked, dead = 0, []
    for page in [*PAGES, *ROOT.glob("*.md"), *ROOT.glob(".github/*.md")]:
        for link in re.findall(r'(?:\]\(|src=")([^)"\s]+)', re.sub(r"`[^`]*`", "", prose(page))):
            if (url := urlsplit(link)).scheme:
                continue
            checked += 1
            target = (page.parent / unquote(url.path)).resolve() if url.path else page
            off_site = page in PAGES and not (target.is_file() and target.is_relative_to(NBS.resolve()))
            if not target.exists() or off_site or (url.fragment and url.fragment not in anchors(target)):
                dead.append(f"{page.relative_to(ROOT)}: {link}")
    assert checked and not dead


def sidebar_pages(entry):
    if isinstance(entry, str):
        return list(NBS.glob(entry))
    if isinstance(entry, dict):
        return sidebar_pages(entry.get("contents") or entry.get("auto") or entry["href"])
    return [page for part in entry for page in sidebar_pages(part)]


def test_the_sidebar_has_every_page():
    sidebar = yaml.safe_load((NBS / "_quarto.yml").read_text(encoding="utf-8"))["website"]["sidebar"]
    assert not set(PAGES) - set(sidebar_pages(sidebar))


def test_the_site_checker_finds_dead_links(tmp_path):
    alive = ["a%20b.html#here", "#", "./", "https://example.invalid/"]
    dead = ["../index.html", "/index.html", "a%20b.html#gone", "gone.html"]
    (tmp_path / "a b.html").write_text('<h2 id="here"></h2><img src="gone.png">')
    (tmp_path / "index.html").write_text("".join(f'<a href="{link}"></a>' for link in alive + dead))
    assert dead_links(tmp_path) == ["a b.html: gone.png", *(f"index.html: {link}" for link in dead)]
    assert dead_links(tmp_path / "unbuilt")


def test_saved_outputs_name_no_local_folder():
    local = re.compile(r"site-packages|(?<![\w.~])/(?:tmp|home|root|Users)/")
    assert not [page.name for page in PAGES if page.suffix == ".ipynb" and local.search(shown(page))]
