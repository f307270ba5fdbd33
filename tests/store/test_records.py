import msgspec

from nightrig.store.folder import FolderStore
from nightrig.store.records import read_history
from nightrig.values.history import Record


def test_the_limit_counts_runs_and_keeps_all_their_tries_in_order(tmp_path):
    store = FolderStore(tmp_path)
    for run in ("1", "2", "2-try2", "2-try10", "4", "4-try2"):
        record = Record(run=run, job="j", verdict="pass", complete=True)
        store.put(f"history/j/{run}.json", msgspec.json.encode(record))
    store.put("history/j/3.json", b"damaged")
    assert [record.run for record in read_history(store, "j", "4", 1)] == ["2", "2-try2", "2-try10"]
