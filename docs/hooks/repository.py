"""A mkdocs hook that brings the README, CONTRIBUTING.md, the changelog, the confs and the recipes into the site.

Links are written to work in the repository. The site has docs/ at its root, so they are rewritten for it.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
_OUTSIDE_DOCS = ("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "conf/*.conf", "egs/*/*.*", "egs/*/*/*.*")
_CODE_SPAN = re.compile(r"`[^`\n]+`")
_RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def _place_in_site(path: Path) -> str:
    if path.is_dir():
        path = path / "README.md"
    name = path.relative_to(ROOT).as_posix()
    return "index.md" if name == "README.md" else name.removeprefix("docs/")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for pattern in _OUTSIDE_DOCS:
        for path in sorted(ROOT.glob(pattern)):
            if "__pycache__" not in path.parts:
                files.append(File.generated(config, _place_in_site(path), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    if page.file.abs_src_path is None:  # a page of the reference
        return markdown
    folder = Path(page.file.abs_src_path).parent

    def relinked(link: re.Match[str]) -> str:
        target = _place_in_site((folder / link[0]).resolve())
        return posixpath.relpath(target, posixpath.dirname(page.file.src_uri) or ".")

    markdown = _CODE_SPAN.sub(lambda code: code[0].replace(r"\|", "|"), markdown)  # only GitHub needs the escape
    return _RELATIVE_LINK.sub(relinked, markdown)
