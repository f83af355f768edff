"""As `passkey`, with four keys of which one is asked for."""

from posemb.evaluation.evaluators.passkey import Passkey


class MultiKey(Passkey):
    name, keys = "multi_key", 4
