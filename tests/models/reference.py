"""A whole model with ALiBi and two heads, written out for one row in float64 NumPy."""

import numpy as np
from scipy.special import erf, expit

from posemb.models.parameters import named, parameters
from tests.helpers import softmax

SLOPES = (2**-4, 2**-8)
FUNCTIONS = {
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu_exact": lambda x: x / 2 * (1 + erf(x / np.sqrt(2))),
    "relu": lambda x: np.maximum(x, 0),
    "swiglu": lambda x: x / (1 + np.exp(-x)),
}
FUNCTIONS["geglu"] = FUNCTIONS["gelu"]


class Reference:
    """Reads the options as the user gave them, and insists on using every weight."""

    def __init__(self, model, options):
        self.weights = {name: np.float64(x) for name, x in named(parameters(model)).items()}
        self.option, self.used, self.imbalances = options.get, set(), []
        self.placement, self.layers = self.option("norm_placement", "pre"), options["layers"]

    def weight(self, name):
        self.used.add(name)
        return self.weights[name]

    def linear(self, x, name):
        kind = "qkv" if name.endswith(("query", "key", "value")) else "not_qkv"
        biased = self.option("biases") in (kind, "all")
        return x @ self.weight(f"{name}.kernel") + (self.weight(f"{name}.bias") if biased else 0)

    def norm(self, x, name):
        epsilon, scale = self.option("norm_epsilon", 1e-5), self.weight(f"{name}.scale")
        if self.option("norm") == "rms":
            return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + epsilon) * scale
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        biased = self.option("norm") != "layer_no_bias"
        return x * scale + (self.weight(f"{name}.bias") if biased else 0)

    def capped(self, x, option):
        cap = self.option(option)
        return cap * np.tanh(x / cap) if cap else x

    def heads(self, x, name, count, before_norm=lambda head, number: head):
        limit = self.option("clip_qkv", np.inf)
        x = np.clip(self.linear(x, name), -limit, limit)
        x = np.hstack([before_norm(head, n) for n, head in enumerate(np.split(x, count, 1))])
        kind = not name.endswith("value") and self.option("qk_norm")
        heads = np.split(self.norm(x, f"{name}_norm") if kind == "all_heads" else x, count, 1)
        return [self.norm(head, f"{name}_norm") if kind is True else head for head in heads]

    def bias(self, length, layer, causal):
        i, j = np.arange(length)[:, None], np.arange(length)
        near = np.ones((length, length), bool)
        skipped = {"even": 1, "odd": 0}.get(self.option("window_layers"))
        if self.option("window") and layer % 2 != skipped:
            near &= abs(i - j) < self.option("window")
        if size := self.option("mask_block"):
            near &= abs(i // size - j // size) <= 1
        sees = (near | (j < self.option("sinks", 0))) & ((j <= i) | (not causal))
        return [np.where(sees, -slope * abs(i - j), -np.inf) for slope in SLOPES]

    def cross_bias(self, targets, sources):
        if not self.option("cross_position"):
            return 0, 0
        start = sources if self.option("cross_position") == "after_source" else 0
        distance = start + np.arange(targets)[:, None] - np.arange(sources)
        return [-slope * abs(distance) for slope in SLOPES]

    def shifted(self, x, name, head):
        if self.option("kv_shift") == "keys_and_values":
            own, other = (self.weight(f"{name}.{gain}")[head] for gain in ("current", "previous"))
        elif self.option("kv_shift") == "keys" and name.endswith("key"):
            other = 1 / (1 + np.exp(-self.weight(f"{name}.logit")[head]))
            own = 1 - other
        else:
            return x
        return np.array([own * x[t] + (other * x[t - 1] if t else 0) for t in range(len(x))])

    def gated_shift(self, x, asked, name, part):
        def shifted(head, number):
            if self.option("kv_shift") != "gated" or asked is not x:
                return head
            share = expit(x @ self.weight(f"{name}.shift.{part}.logit.kernel")[:, number])
            before = [0 * head[0], *head]
            return np.array([a * before[t] + (1 - a) * head[t] for t, a in enumerate(share)])

        return shifted

    def attention(self, x, asked, name, biases):
        shared = self.option("kv_heads", 2)
        queries = self.heads(x, f"{name}.query", 2)
        keys, values = (
            self.heads(asked, f"{name}.{part}", shared, self.gated_shift(x, asked, name, part))
            for part in ("key", "value")
        )
        mixed = []
        for head, q in enumerate(queries):
            k, v = keys[head % shared], values[head % shared]
            if asked is x:
                k = self.shifted(k, f"{name}.shift.key", head % shared)
                v = self.shifted(v, f"{name}.shift.value", head % shared)
            scale = self.option("attention_scale", q.shape[1] ** -0.5)
            logits = self.capped(q @ k.T * scale, "attention_softcap") + biases[head]
            if self.option("learned_sinks"):  # one more key, whose value is zero
                logits = np.c_[logits, np.full(len(q), self.weight(f"{name}.sink")[head])]
                v = np.r_[v, 0 * v[:1]]
            mixed.append(softmax(logits) @ v)
        if self.option("output_gate") == "normed":
            mixed = [self.norm(head, f"{name}.head_norm") for head in mixed]
        gate = expit(x @ self.weight(f"{name}.gate.kernel")) if self.option("output_gate") else 1
        return self.linear(np.hstack(mixed) * gate, f"{name}.output")

    def dense(self, x, apply):
        activation = self.option("activation", "gelu")
        if activation.endswith("glu"):
            return apply(FUNCTIONS[activation](apply(x, "gate")) * apply(x, "up"), "down")
        return apply(FUNCTIONS[activation](apply(x, "up")), "down")

    def feed_forward(self, x, name):
        experts, active = self.option("experts"), self.option("active_experts", 2)
        if not experts:
            return self.dense(x, lambda y, part: self.linear(y, f"{name}.{part}"))
        probabilities = softmax(x @ self.weight(f"{name}.router.kernel"))
        out, load = np.zeros_like(x), np.zeros(experts)
        for token, p in enumerate(probabilities):
            best = np.argsort(-p)[:active]
            load[best] += 1 / (active * len(x))
            for e in best:
                answer = self.dense(
                    x[token], lambda y, part, e=e: y @ self.weight(f"{name}.{part}.kernel")[e]
                )
                out[token] += p[e] / p[best].sum() * answer
        self.imbalances.append(experts * load @ probabilities.mean(0))
        return out

    def stack(self, ids, name, alpha, memory=None):
        x = self.weight("tokens.embedding")[ids] * self.option("embedding_scale", 1)
        if self.option("embedding_norm"):
            x = self.norm(x, f"{name}.embedding_norm")
        for layer in range(self.layers):
            biases, entering = self.bias(len(ids), layer, name == "decoder"), x
            branches = {
                "attention": lambda h, at, biases=biases: self.attention(h, h, at, biases),
                "cross_attention": lambda h, at: self.attention(
                    h, memory, at, self.cross_bias(len(h), len(memory))
                ),
                "feed_forward": self.feed_forward,
            }
            if memory is None:
                del branches["cross_attention"]
            for part, branch in branches.items():
                at = f"{name}.blocks.{layer}.{part}"
                if self.placement in ("post", "deep"):
                    kept = alpha * x if self.placement == "deep" else x
                    x = self.norm(kept + branch(x, at), f"{at}_norm")
                    continue
                read = entering if self.option("parallel_residual") else x
                out = branch(
                    read if self.placement == "output" else self.norm(read, f"{at}_norm"), at
                )
                out = self.norm(out, f"{at}_output_norm") if self.placement != "pre" else out
                x = x + self.option("residual_scale", 1) * out
        return x if self.placement in ("post", "deep") else self.norm(x, f"{name}.norm")

    def logits(self, ids, source=None):
        n = self.layers
        if source is not None:
            memory = self.stack(source, "encoder", 0.81 * (n**4 * n) ** (1 / 16))
            x = self.stack(ids, "decoder", (3 * n) ** 0.25, memory)
        elif self.option("architecture") == "encoder":
            x = self.linear(self.stack(ids, "encoder", (2 * n) ** 0.25), "transform")
            x = self.norm(FUNCTIONS[self.option("activation", "gelu")](x), "transform_norm")
        else:
            x = self.stack(ids, "decoder", (2 * n) ** 0.25)
        tied = self.option("tie_embeddings")
        head = self.weight("tokens.embedding").T if tied else self.weight("head.kernel")
        assert self.used == set(self.weights)
        return self.capped(self.option("output_scale", 1) * x @ head, "output_softcap")
