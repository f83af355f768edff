"""Checkpoints, locks and tables on storage that fails, or under names that look like patterns."""

import errno
import fcntl
import os
import shutil
import signal
import threading

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import posemb
from posemb.cli.main import main
from posemb.config.load import read_config
from posemb.data.cache import Cache
from posemb.experiment.recording import Recording
from posemb.models.parameters import parameters
from posemb.report.plots.pictures import draw_run
from posemb.runs import checkpoints, recorder
from posemb.runs.checkpoints import Checkpoints
from posemb.runs.metrics import Metrics
from posemb.runs.recorder import Recorder
from posemb.runs.results import DOCUMENTS, RESULTS
from posemb.system import lock, storage
from posemb.system.paths import StrictPath
from tests.helpers import close, flags, snapshot
from tests.runs.faults import watching


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(checkpoints, "RETRY_SECONDS", (1e-3, 1e-3))
    for name, seconds in {"RENEW": 0.02, "LAPSE": 0.5, "SETTLE": 0.01, "PATIENCE": 0}.items():
        monkeypatch.setattr(lock, f"{name}_SECONDS", seconds)


@pytest.mark.parametrize("path", ["checkpoints", "checkpoints/12/notes/metadata", "results.csv"])
@pytest.mark.parametrize("lasting", [False, True])
def test_an_error_while_resuming_deletes_nothing(run, tiny, capsys, path, lasting):
    def error_for(met):
        return errno.ESTALE if met.path == path and (lasting or not met.earlier) else None

    before = snapshot(run)
    with watching(run, error_for):
        code = main(["train", "--workdir", str(run), *flags(tiny)])
    assert snapshot(run) == before
    assert code == (lasting or path != "checkpoints/12/notes/metadata")
    assert (os.strerror(errno.ESTALE) in capsys.readouterr().err) == code


def test_a_lasting_error_inside_orbax_is_not_taken_for_damage(run):
    failing = watching(run, lambda met: met.path.endswith("parameters/checkpoint") and errno.EIO)
    with failing, pytest.raises(posemb.RunError, match="The storage fails"):
        posemb.load(run)


def test_a_config_that_cannot_be_looked_at_is_not_called_missing(run):
    failing = watching(run, lambda met: met.name == "stat" and errno.EIO)
    with failing, pytest.raises(OSError, match=os.strerror(errno.EIO)):
        read_config(run / "config.json")


def test_a_damaged_checkpoint_is_kept_aside(run, tiny):
    (run / "checkpoints/12/notes/metadata").write_text("{")
    damaged = list(snapshot(run / "checkpoints/12").values())
    posemb.train(tiny, run)
    assert Checkpoints(run).steps() == [8, 12]
    assert sorted(snapshot(run / "checkpoints/damaged_12_1").values()) == sorted(damaged)


def test_a_workdir_is_never_a_pattern(run, tiny, tmp_path):
    workdir = tmp_path / "lr[3e-3] *?#%41 'é'" / "run"
    assert posemb.train(tiny, workdir) == RESULTS.read(run)
    close(*(parameters(posemb.load(folder)[0]) for folder in (workdir, run)), 0)


@pytest.mark.parametrize("name", ["caf\udce9", "az://bucket/lr[3e-3]"])
def test_a_workdir_that_cannot_hold_checkpoints_is_refused(name):
    with pytest.raises(posemb.UsageError, match=r"Choose a.* workdir"):
        checkpoints.require_storable(storage.locate(name))


def test_training_stops_at_a_first_save_that_cannot_be_read_back(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(StrictPath, "glob", lambda self, pattern: iter(()))
    with pytest.raises(posemb.RunError, match="Could not save step 4"):
        posemb.train(tiny, tmp_path)
    assert Metrics(storage.locate(tmp_path)).read()[-1]["step"] == 4


def test_a_stopped_evaluation_goes_on_and_a_finished_one_measures_afresh(run, monkeypatch):
    lengths, measure, stops_at = [], Recording._measure, [24]

    def counted(self, measurer, place):
        if place["length"] in stops_at:
            signal.raise_signal(signal.SIGTERM)
        lengths.append(place["length"])
        return measure(self, measurer, place)

    monkeypatch.setattr(Recording, "_measure", counted)
    monkeypatch.setattr(recorder, "WORK_PER_SAVE", 1e9)  # the stop itself must save
    words = ["eval", "--workdir", str(run), "--config.eval.lengths=8,16,24,32"]
    assert main(words) == 128 + signal.SIGTERM
    stops_at.clear()
    assert main(words) == 0
    assert lengths == [8, 16, 24, 32]
    resumed = RESULTS.read(run), DOCUMENTS.read(run)
    assert main(words) == 0
    assert lengths == [8, 16, 24, 32] * 2
    assert (RESULTS.read(run), DOCUMENTS.read(run)) == resumed


def test_the_bytes_written_to_a_table_are_linear_in_its_rows(tmp_path, monkeypatch):
    """On a clock by which scoring a document takes as long as writing 1,000 bytes."""
    clock = {"scored": 0, "written": 0}
    monkeypatch.setattr(recorder.time, "monotonic", lambda: sum(clock.values()))
    monkeypatch.setattr(
        storage, "write_here", lambda path, x: clock.update(written=clock["written"] + len(x))
    )
    with Recorder(tmp_path) as tables:
        for length in range(1000):
            clock["scored"] += 1000
            tables.add(DOCUMENTS, [DOCUMENTS.blank() | {"length": length}])
            tables.save_if_due()
    assert 0 < clock["written"] < clock["scored"] / 4


@pytest.mark.draws
def test_extending_a_run_moves_its_figures_with_its_tables(run, tiny):
    draw_run(storage.locate(run))
    figure = (run / "positions.png").read_bytes()
    (run / "attention.png").write_bytes(b"the user's own")
    posemb.train(tiny | {"train.steps": 14, "eval.position_windows": 0}, run)
    assert not (run / "positions.png").exists()
    assert (run / "at_12_steps/positions.png").read_bytes() == figure
    assert (run / "attention.png").exists()


NAMES = st.text(st.characters(exclude_characters="\0\r", exclude_categories=["Cs"]))
INT64 = st.integers(-(2**63), 2**63 - 1)


@given(st.lists(st.tuples(NAMES, INT64, st.floats(allow_nan=False)), max_size=4))
def test_a_table_is_read_back_as_it_was_written(tmp_path_factory, cells):
    folder, start = tmp_path_factory.mktemp("table"), DOCUMENTS.blank() | {"status": "ok"}
    rows = [start | {"label": s, "document": s, "unit": n, "nats": x} for s, n, x in cells]
    DOCUMENTS.write(folder, rows)
    assert DOCUMENTS.read(folder) == rows


def test_a_name_that_is_not_text_is_escaped_and_still_replaces_its_rows(tmp_path):
    row = DOCUMENTS.blank() | {"status": "ok", "variant": "eval_source=caf\udce9\r.txt"}
    for _ in range(2):
        with Recorder(tmp_path) as tables:
            tables.add(DOCUMENTS, [row])
    assert [row["variant"] for row in DOCUMENTS.read(tmp_path)] == [r"eval_source=caf\xe9\r.txt"]


@pytest.mark.parametrize("separator", ";\t")
def test_a_table_with_another_separator_says_so(run, separator):
    path = run / RESULTS.name
    path.write_text(path.read_text().replace(",", separator))
    with pytest.raises(posemb.UsageError, match="not separated by commas"):
        RESULTS.read(run)


def test_a_spreadsheet_s_row_of_totals_is_no_result(run):
    rows = RESULTS.read(run)
    RESULTS.write(run, [*rows, rows[0] | {"run": "Total", "status": ""}])
    with pytest.raises(posemb.UsageError, match="line 4: it has no status"):
        RESULTS.read(run)


def test_metrics_as_an_editor_or_a_crash_leaves_them(run):
    metrics = Metrics(run)
    content, records = metrics.path.read_bytes(), metrics.read()
    torn = content + b'{"step": 1\0\0\xff'
    for saved in (b"\xef\xbb\xbf" + content.rstrip(), content.replace(b"\n", b"\r"), torn):
        metrics.path.write_bytes(saved)
        assert metrics.read() == records
    for line in (b"caf\xe9\n", b"[]\n"):
        metrics.path.write_bytes(content + line)
        with pytest.raises(posemb.UsageError, match=r"metrics\.jsonl, line 7,"):
            metrics.read()


def test_an_object_store_remembers_no_listing():
    class Store(fsspec.AbstractFileSystem):
        protocol = ("gs", "gcs")  # as gcsfs's, whose constructor looks for credentials

    store = Store()
    store.dircache["bucket"] = []
    assert "bucket" not in store.dircache


@pytest.fixture(params=["noflock", "localflock"])
def lustre(request, tmp_path, monkeypatch):
    def flock(*arguments):
        if request.param == "noflock":
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)  # no lock of another node's is ever seen
    mount, table = tmp_path / "my scratch", tmp_path / "mounts"
    spelled = str(mount).replace(" ", r"\040")
    table.write_text(f"/dev/a / ext4 rw 0 0\nfs {spelled} lustre rw,{request.param} 0 0\n")
    monkeypatch.setattr(lock, "MOUNTS", table, raising=False)
    mount.mkdir()
    return storage.locate(mount)


def test_without_locks_across_nodes_a_dead_job_lapses_and_a_live_one_refuses(lustre):
    (lustre / lock.NAME).write_text("1\nanother-node\n")
    lock.require_free(lustre)
    with lock.held(lustre), pytest.raises(posemb.UsageError, match=r"the lock \.lock"):
        lock.held(lustre).__enter__()
    assert not lock.is_held(lustre)


def test_without_locks_across_nodes_an_entry_is_built_once(lustre):
    cache, builds, building = Cache.at(str(lustre)), [], threading.Event()

    def build(folder):
        builds.append(folder)
        building.set()
        threading.Event().wait(0.2)

    first = threading.Thread(target=cache.entry, args=("entry", build))
    first.start()
    building.wait()
    assert cache.entry("entry", build).is_dir()
    first.join()
    assert len(builds) == 1


def test_an_entry_that_cannot_be_looked_at_is_not_built_again(tmp_path):
    cache = Cache.at(str(tmp_path))
    cache.entry("entry", lambda folder: (folder / "a").write_text("first"))
    failing = watching(
        tmp_path, lambda met: met.path == "entry/a" and met[0] == "stat" and errno.EIO
    )
    with failing, pytest.raises(OSError, match=os.strerror(errno.EIO)):
        cache.entry("entry", lambda folder: None)
    assert (tmp_path / "entry/a").read_text() == "first"
    shutil.rmtree(tmp_path / "entry")
    assert cache.find("entry") is None
