# Only the files under `out`
_target_: minrank.CsvLogger
