"""Our own files on a stand-in for an object store. Orbax's stay on the disk."""

import io

import fsspec
import pytest
from etils import epath
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

import posemb
from posemb.cli.main import main
from posemb.runs import checkpoints
from posemb.runs.metrics import Metrics
from posemb.runs.results import RESULTS
from posemb.system import lock
from posemb.training.loop import Loop


class Store(MemoryFileSystem):
    """Whole objects only: no append, no rename, no folders, and none shows until closed."""

    protocol = "az"  # a scheme of epath's that has no client here, so nothing can call out

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + str(path).removeprefix("az://").strip("/")

    def _open(self, path, mode="rb", **options):
        assert mode in ("rb", "wb"), f"an object cannot be opened with {mode}"
        path = self._strip_protocol(path)
        if mode == "rb":
            return io.BytesIO(self.cat_file(path))

        class Upload(io.BytesIO):
            def close(upload):
                if not upload.closed:
                    self.store[path] = MemoryFile(self, path, upload.getvalue())
                super().close()

        return Upload()

    def mv(self, *paths, **options):
        raise AssertionError("an object cannot be renamed")

    def mkdir(self, *paths, **options):
        pass


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("EPATH_USE_TF", "false")
    monkeypatch.setattr(Store, "store", {})
    fsspec.register_implementation("az", Store, clobber=True)
    monkeypatch.setattr(
        checkpoints, "folder_of", lambda run: epath.Path(tmp_path, "orbax", run.name)
    )
    for name, seconds in {"RENEW": 0.02, "LAPSE": 0.5, "SETTLE": 0.01}.items():
        monkeypatch.setattr(lock, f"{name}_SECONDS", seconds)
    monkeypatch.chdir(tmp_path)
    return epath.Path("az://bucket")


@pytest.mark.slow
@pytest.mark.draws
def test_a_run_resumes_evaluates_and_reports_there(bucket, run, tiny, monkeypatch):
    workdir, save = bucket / "run", Loop._save

    def dies_at_8(self, step, *state):
        if step == 8:
            raise KeyboardInterrupt
        save(self, step, *state)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_save", dies_at_8)
        with pytest.raises(KeyboardInterrupt):
            posemb.train(tiny, str(workdir))
    assert [line["step"] for line in Metrics(workdir).read()] == [2, 4]
    assert posemb.train(tiny, str(workdir)) == RESULTS.read(workdir) == RESULTS.read(run)
    assert [m["loss"] for m in Metrics(workdir).read()] == [m["loss"] for m in Metrics(run).read()]
    assert posemb.evaluate(str(workdir)) == RESULTS.read(run)
    assert main(["report", str(bucket), "--out", str(bucket / "report")]) == 0
    assert (bucket / "report" / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert not lock.is_held(workdir)


def test_a_live_lease_refuses_and_a_dead_one_lapses(bucket):
    with lock.held(bucket) as verify:
        with pytest.raises(posemb.UsageError, match="Another command"), lock.held(bucket):
            pass
        verify()
    (bucket / lock.NAME).write_text("a command that was killed")
    with lock.held(bucket) as verify:
        verify()


def test_a_command_that_lost_its_lease_stops(bucket, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 60)
    with lock.held(bucket) as verify:
        (bucket / lock.NAME).write_text("a rival")
        with pytest.raises(posemb.RunError, match="taken over"):
            verify()
    assert (bucket / lock.NAME).read_text() == "a rival"
