"""Adds the repository's top-level pages to the manual, and makes two checks that MkDocs lacks."""

import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import get_plugin_logger
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from pygments.formatters import HtmlFormatter

import minrank

ROOT = Path(__file__).resolve().parents[1]
TOP_PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")
REMOTE_FILE = re.compile(r'<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)="((?:https?:)?//[^"]*)')
DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)

log = get_plugin_logger("minrank")


class FenceDoctests(griffe.Extension):
    """Markdown would read the `>>>` of an example as a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name in TOP_PAGES:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    colours = HtmlFormatter().get_style_defs(".highlight")
    files.append(File.generated(config, "pygments.css", content=colours))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Links are written for the repository, where the top-level pages lie one folder higher."""
    if page.file.src_uri == "reference/api.md":
        documented = re.findall(r"^::: minrank\.(\w+)$", markdown, re.MULTILINE)
        for name in sorted(set(minrank.__all__) - set(documented)):
            log.warning(f"docs/reference/api.md lacks the line '::: minrank.{name}'.")
    if page.file.src_uri in TOP_PAGES:
        return markdown.replace("](docs/", "](")
    return markdown.replace("](../../", "](../")


def on_post_page(output: str, page: Page, **_: object) -> None:
    for address in REMOTE_FILE.findall(output):
        log.warning(f"{page.file.src_uri} loads {address}. The manual must work offline.")
