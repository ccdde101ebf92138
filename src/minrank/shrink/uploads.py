"""A shrink in W&B: one run for each budget, with its tables, its charts and its figures."""

import wandb

from minrank.audit.wording import shared_model
from minrank.render.export import export_figure
from minrank.shrink.files import TABLES, ShrinkFolder
from minrank.shrink.results import charts_of
from minrank.shrink.wording import headline
from minrank.tracking.uploads import Uploads, digest_of, say, table_of


class ShrinkUploads(Uploads):
    def finish(self) -> None:
        shrink = ShrinkFolder(self.folder.path).read_shrink()
        found, digest = shrink.findings, digest_of(shrink.id)
        run_id = f"shrink-{self.manifest['id']}-{shrink.id[:8]}"
        if found is None or self._published(run_id) == digest:
            return
        logged: dict[str, object] = {}
        for name, spec in charts_of(shrink).items():
            drawn = export_figure(spec, "svg").decode()
            logged[f"charts/{name}"] = wandb.Html(drawn, data_is_not_path=True)
            say()
        model = shared_model(shrink.model)
        config = shrink.settings | model | {"versions": shrink.versions, "commit": shrink.commit}
        for key in ("text", "test_text"):
            config[key] = [text["name"] for text in shrink.texts if text["key"] == key]
        run = self._open(run_id, f"shrink {model['checkpoint']}", "shrink", config)
        run.log(logged | {t: table_of(getattr(found, t)) for t in TABLES if getattr(found, t)})
        held_out = {
            k: found.losses[0][k] for k in ("original_loss", "loss", "increase", "standard_error")
        }
        run.summary.update(
            {"verdict": headline(shrink), "cache_kept": found.cache, "confirmed": found.confirmed}
            | held_out
            | {f"{key}_before": value for key, value in found.before.items()}
            | {f"{key}_after": value for key, value in found.after.items()}
            | {f"speedup_at_batch_{row['batch']}": row["speedup"] for row in found.speed}
        )
        self._close(run, digest, exit_code=0)
