"""Tunes a model's sites that no table covers, into the user's table: `python -m ... CONFIG`."""

import sys

import msgspec

from stoker.core.config import EngineConfig
from stoker.core.errors import StokerError
from stoker.engine.children import exit_with_parent
from stoker.ops.cuda.tactics import read_table, user_table_path, write_table
from stoker.tools.export import with_progress
from stoker.tools.tune import start_tuner


def _fill_gaps(config: EngineConfig) -> None:
    tuner = start_tuner(config)
    known = tuner.ops.tactics.sites
    if untuned := [contest for contest in tuner.contests() if not known.get(contest.site)]:
        progress = with_progress(untuned, len(untuned), "Tuning", "site")
        sites = tuner.run(untuned, lambda: next(progress))
        path = user_table_path(tuner.ops.gpu.name)
        write_table(path, read_table(path) | sites)


if __name__ == "__main__":
    exit_with_parent(is_daemon=True)
    try:
        _fill_gaps(msgspec.json.decode(sys.argv[1], type=EngineConfig))
    except StokerError as error:
        sys.exit(f"stoker: error: {error}")
