"""Pages from templates. A stored report.html is one file that opens offline."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from minrank.render import vega
from minrank.render.tables import cell
from minrank.store.files import FORMAT


@dataclass(frozen=True)
class Page:
    package: str
    """The package whose templates/ folder has the template."""
    template: str
    values: dict[str, Any]

    def standalone(self) -> str:
        template = templates(self.package).get_template(self.template)
        return template.render(self.values, vega=vega.bundle())


@cache
def templates(*packages: str) -> Environment:
    """Templates of the packages named come first, so they can replace the shared ones."""
    loader = ChoiceLoader([PackageLoader(package) for package in (*packages, "minrank.render")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters.update(cell=cell)
    environment.globals["format"] = FORMAT
    return environment
