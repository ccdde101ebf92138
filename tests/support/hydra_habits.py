"""Hydra callbacks and tasks as its users write them."""

import json
import os
from pathlib import Path

from hydra.experimental.callback import Callback

import minrank


class Recording(Callback):
    def __init__(self, file):
        self.file = Path(file).absolute()

    def write(self, *event):
        with self.file.open("a") as file:
            print(json.dumps(event), file=file)

    def on_run_start(self, config, **others):
        self.write("run_start")

    def on_run_end(self, config, **others):
        self.write("run_end", Path(config.out, "results.csv").exists())

    def on_multirun_start(self, config, **others):
        self.write("multirun_start")

    def on_multirun_end(self, config, **others):
        self.write("multirun_end", Path(config.out, "results.csv").exists())

    def on_job_start(self, config, **others):
        self.write("job_start", config.rank)

    def on_job_end(self, config, job_return, **others):
        self.write("job_end", config.rank, job_return.return_value)


class ReadsEnvironment(minrank.Teacher):
    def generate(self):
        assert os.environ["DATA_HOME"] == "here"
        return super().generate()

    def objective(self, prediction, batch, progress):
        assert os.environ["DATA_HOME"] == "here"
        return super().objective(prediction, batch, progress)
