"""All queries as one strip. It serves every method, and is the fastest on short inputs."""

from posemb.attention.hooks import one_strip
from posemb.attention.spec import FEATURES, Backend, Call
from posemb.position import Outputs


def attend(call: Call) -> Outputs:
    return one_strip(call.method, call.queries, call.keys, call.project)


BACKEND = Backend(platforms=("cpu", "gpu", "tpu"), features=FEATURES, with_hooks=attend)
