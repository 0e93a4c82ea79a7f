"""List the dead links of the built site: `python tests/site_links.py _docs`. Links to other sites are not followed."""

import sys
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup


@cache
def links_and_anchors(page):
    soup = BeautifulSoup(page.read_bytes(), "html.parser")
    links = {tag[name] for name in ("href", "src") for tag in soup(attrs={name: True})}
    return links, {tag["id"] for tag in soup(id=True)}


def is_alive(link, page, site):
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return True
    target = (page.parent / unquote(url.path)).resolve() if url.path else page
    target = target / "index.html" if target.is_dir() else target
    if not target.is_file() or not target.is_relative_to(site):
        return False
    return not url.fragment or target.suffix != ".html" or unquote(url.fragment) in links_and_anchors(target)[1]


def dead_links(site):
    site = Path(site).resolve()
    if not (site / "index.html").is_file():
        return [f"{site} has no index.html"]
    return [
        f"{page.relative_to(site).as_posix()}: {link}"
        for page in sorted(site.rglob("*.html"))
        for link in sorted(links_and_anchors(page)[0])
        if not is_alive(link, page, site)
    ]


if __name__ == "__main__":
    sys.exit("\n".join(dead_links(sys.argv[1])) or 0)
