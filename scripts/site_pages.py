"""MkDocs hooks: add the root's pages and the API reference to the manual's site."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PACKAGES = [
    *("model", "calibration", "metrics", "plots", "corruptions", "data"),
    *("networks", "methods", "training", "studies", "report", "cli"),
]
ROOT_PAGES = {
    "index.md": "README.md",
    "contributing.md": "CONTRIBUTING.md",
    "changelog.md": "CHANGELOG.md",
}
# A decorator gives the factories their signature, which reading the source would miss.
INSPECTED = "\n    options: {force_inspection: true, inherited_members: false}"


def on_config(config: Any) -> None:
    config.nav.insert(2, {"API reference": [f"reference/{name}.md" for name in PACKAGES]})


def on_files(files: Files, config: Any) -> Files:
    pages = {
        page: (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        for page, source in ROOT_PAGES.items()
    }
    for name in PACKAGES:
        options = INSPECTED if name == "networks" else ""
        pages[f"reference/{name}.md"] = f"# est_cert.{name}\n\n::: est_cert.{name}{options}\n"
    for page, text in pages.items():
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links that leave the manual work in the repository alone."""
    markdown = re.sub(
        r"\((?:\.\./)?(CONTRIBUTING|CHANGELOG)\.md", lambda m: f"({m[1].lower()}.md", markdown
    )
    return re.sub(r"\[([^]]*)\]\((?:\.\./)?(notebooks[^)]*)\)", r"\1 (`\2`)", markdown)
