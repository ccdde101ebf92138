"""An audit in W&B: one run with its tables, its heat maps and its loss curves."""

from collections import defaultdict
from typing import Any

import wandb

from minrank.audit.files import Audit, AuditFolder
from minrank.audit.results import charts_of
from minrank.audit.wording import answer, headline, shared_model, uncut
from minrank.render.export import export_figure
from minrank.tracking.uploads import Uploads, digest_of, say, table_of, with_sortable_keys


class AuditUploads(Uploads):
    def finish(self) -> None:
        audit, run_id = AuditFolder(self.folder.path).read_audit(), f"audit-{self.manifest['id']}"
        digest = digest_of([[text.id, text.name] for text in audit.texts])
        if not audit.texts or self._published(run_id) == digest:
            return
        maps, model = _heat_maps(audit), shared_model(audit.model)
        config = audit.settings | model | {"versions": audit.versions, "commit": audit.commit}
        config["text"] = [text.name for text in audit.texts]
        run = self._open(run_id, f"audit {model['checkpoint']}", "audit", config)
        run.log(
            {"heads": table_of(audit.heads), "truncation": table_of(audit.truncation)}
            | {"loss_curves": _loss_curves(audit)}
            | {f"heat_maps/{k}": wandb.Html(svg, data_is_not_path=True) for k, svg in maps.items()}
        )
        summary: dict[str, Any] = {"verdict": headline(audit)}
        for text in audit.texts:
            suffix = f" ({text.name})" if len(audit.texts) > 1 else ""
            summary[f"verdict{suffix}"] = answer(audit, text)
            summary[f"loss{suffix}"] = uncut(text)["loss"]
            for key in ("method", "rank", "increase", "confirmed") if text.budget else ():
                summary[f"chosen_{key}{suffix}"] = (text.budget or {})[key]
        run.summary.update(with_sortable_keys(summary))
        self._close(run, digest, exit_code=0)


def _heat_maps(audit: Audit) -> dict[str, str]:
    """Draw each kind of map once, its texts side by side. W&B has no heat map of its own."""
    drawn: dict[str, str] = defaultdict(str)
    for chart in charts_of(audit):
        if chart.key != "loss":
            drawn[chart.key] += export_figure(chart.spec, "svg").decode()
            say()
    return drawn


def _loss_curves(audit: Audit) -> Any:
    several = len(audit.texts) > 1
    points = [
        [row["rank"], row["loss"], f"{row['method']}, {row['text']}" if several else row["method"]]
        for row in audit.truncation
    ]
    curves = wandb.Table(columns=["rank", "loss", "method"], data=points)
    return wandb.plot.line(curves, "rank", "loss", "method", "held-out loss by rank")
