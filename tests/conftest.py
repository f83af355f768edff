import gc
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

# Before anything imports these libraries: nothing in the tests may call out.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    XLA_PYTHON_CLIENT_PREALLOCATE="false",  # several processes share a GPU
)
os.environ.setdefault(
    "JAX_NUM_CPU_DEVICES", "1"
)  # or the first command would open one for each core
SCRATCH = tempfile.TemporaryDirectory(prefix="posemb-tests-")
for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
    os.environ[name] = os.path.join(SCRATCH.name, name.lower())
os.environ["XDG_STATE_HOME"] = os.path.join(SCRATCH.name, "state")
os.environ["POSEMB_CACHE_DIR"] = os.path.join(SCRATCH.name, "data")
# One cache of compiled programs serves all workers, their processes, and later runs of the tests.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "posemb", "tests")
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(CACHE / version("jaxlib"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # source locations slow lowering
gc.set_threshold(100_000, 20, 100)  # JAX's caches hold millions of objects for each pass to visit
# The tests compile hundreds of tiny programs, and optimising them takes longer than running them.
QUICK_COMPILATION = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if version("jaxlib").startswith("0.10."):  # it halves compile times; later versions refuse the flag
    QUICK_COMPILATION += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILATION)

import jaxtyping  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

# Every annotated shape in these modules is checked on every call.
jaxtyping.install_import_hook(
    ["posemb.methods", "posemb.rotary", "posemb.models"], "beartype.beartype"
)

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _figures_only_where_checked(request, monkeypatch):
    """Drawing a run takes longer than training a tiny one."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("posemb.experiment.session.draw_run", lambda path: None)


@pytest.fixture
def optimised(monkeypatch):
    """For a test whose programs run for longer than they compile."""
    from tests.helpers import OPTIMISED

    monkeypatch.setattr("posemb.attention.device._cpu_options", lambda: OPTIMISED)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from tests.helpers import write_corpus

    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture
def tiny(corpus):
    """A config that trains and evaluates in a few seconds."""
    from tests.helpers import TINY

    return TINY | {"data.source": str(corpus)}


@pytest.fixture(scope="session")
def _trained(corpus, tmp_path_factory):
    import posemb
    from tests.helpers import TINY

    workdir = tmp_path_factory.mktemp("trained") / "run"
    posemb.train(TINY | {"data.source": str(corpus)}, workdir)
    return workdir


@pytest.fixture
def run(_trained, tmp_path):
    """A private copy of a finished run of the tiny config."""
    return shutil.copytree(_trained, tmp_path / "run")
