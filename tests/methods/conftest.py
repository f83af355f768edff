import jax
import pytest


@pytest.fixture(autouse=True)
def _full_precision():
    """These tests call the paths directly, without the model or `attend` that asks a GPU for it."""
    with jax.default_matmul_precision("highest"):
        yield
