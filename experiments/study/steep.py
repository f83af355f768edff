"""ALiBi with slopes that can single out a neighbour."""

from posemb.methods.alibi import ALiBi


class Steep(ALiBi):
    def bias(self, distance, layer):
        return 8 * super().bias(distance, layer)
