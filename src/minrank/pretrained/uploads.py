"""An audit or a shrink in W&B: one run with its tables, its charts and its summary."""

from typing import Any

import wandb

from minrank.pretrained.results import PretrainedResults, shared_model
from minrank.render.export import export_figure
from minrank.tracking.uploads import Uploads, digest_of, say, table_of, with_sortable_keys


class PretrainedUploads(Uploads):
    results: PretrainedResults

    def finish(self) -> None:
        own = self.results.publication()
        if own is None:
            return
        kind, record, digest = self.manifest["kind"], own.record, digest_of(own.identity)
        run_id = f"{kind}-{self.manifest['id']}{own.suffix}"
        if self._published(run_id) == digest:
            return
        logged: dict[str, Any] = {name: table_of(rows) for name, rows in own.tables.items() if rows}
        for name, specs in own.charts.items():
            drawn = "".join(export_figure(spec, "svg").decode() for spec in specs)
            logged[name] = wandb.Html(drawn, data_is_not_path=True)
            say()
        if own.loss_by_rank:
            logged["loss_curves"] = wandb.plot.line(
                table_of(own.loss_by_rank), "rank", "loss", "method", "test loss by rank"
            )
        model = shared_model(record.model)
        config = record.settings | model | {"versions": record.versions, "commit": record.commit}
        run = self._open(run_id, f"{kind} {model['checkpoint']}", kind, config | own.texts)
        run.log(logged)
        run.summary.update(with_sortable_keys(own.summary))
        self._close(run, digest, exit_code=0)
