"""The conditions under which a protocol's targets are scored, as documents.csv names them."""

PLAIN = "plain"
WINDOWED, SWAPPED = "windowed", "swapped"  # controls, which take distant text away
UNIGRAM, CACHE = "unigram", "cache"  # yardsticks, which count tokens

LEAST_GAIN = 0.001  # nats per target, so that rounding cannot pass for a gain
