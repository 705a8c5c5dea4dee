"""Whether two passes over the same tokens gave the same states.

Rounding differs from pass to pass. In a dense model it stays small. In a mixture of experts it now and then
picks another expert, and such differences add up with depth. So a layer is allowed only as much as the
routers before it can explain.
"""

from dataclasses import dataclass

import numpy as np

from eagle3pipe.states import States, to_float
from eagle3pipe.target.facts import Target

_MOST_BY_ROUTING = 0.75  # what a median cosine may lose after all of a model's layers have routed
_STRETCH = 16  # tokens in a block of vLLM's cache
_STRETCH_ALLOWANCE = 0.8  # of a layer's least cosine: a long run has many stretches, and some are unlucky
_FEWEST = 6  # tokens; the median of fewer may only show that one token went to another expert


@dataclass(frozen=True)
class Comparison:
    cosines: np.ndarray  # [T, layers]
    growth: np.ndarray  # [T, layers]: the logarithm of the ratio of the two states' lengths

    @staticmethod
    def of(pairs: list[tuple[States, States]]) -> "Comparison":
        products = np.concatenate([_products(first, second) for first, second in pairs], axis=1)
        both, first, second = products.astype(np.float64)
        return Comparison(both / np.sqrt(first * second), np.log(first / second) / 2)

    @property
    def medians(self) -> np.ndarray:
        return np.median(self.cosines, axis=0)

    def __str__(self) -> str:
        return ", ".join(f"{cosine:.3f}" for cosine in self.medians)


def _products(first: States, second: States) -> np.ndarray:
    """[3, T, layers]. A token at a time, since a long sample at Kimi's width is large."""
    tokens = zip(map(to_float, first), map(to_float, second), strict=True)
    return np.stack([[np.vecdot(a, b), np.vecdot(a, a), np.vecdot(b, b)] for a, b in tokens], axis=1)


@dataclass(frozen=True)
class StateTolerance:
    layer_ids: list[int]
    routed: np.ndarray  # for each of them, the layers before it that have experts, as a share of all
    min_cosine: float  # where no routing can differ

    @staticmethod
    def of(target: Target, layer_ids: list[int], min_cosine: float) -> "StateTolerance":
        routers = [max(layer - target.dense_layers, 0) for layer in layer_ids]
        return StateTolerance(layer_ids, np.array(routers) / target.num_layers, min_cosine)

    @property
    def _floors(self) -> np.ndarray:
        return self.min_cosine * (1 - _MOST_BY_ROUTING * self.routed)

    def fault(self, found: Comparison, own: Comparison | None = None) -> str | None:
        """The first layer that differs by more than rounding and routing can explain.

        `own` is how well the engine repeats itself. With it the limit is tighter: twice the difference seen
        in `own` or at the last layer, which is known to be the right one.
        """
        cosines = found.medians
        floors = self._floors
        if own is not None:
            floors = np.maximum(floors, self.min_cosine - 2 * (1 - np.minimum(own.medians, cosines[-1])))
        growths = np.median(found.growth, axis=0)
        for layer, cosine, floor, growth in zip(self.layer_ids, cosines, floors, growths, strict=True):
            if cosine < floor - 1e-6:
                return f"at layer {layer} (median cosine {cosine:.3f}, where {floor:.3f} is the least)"
            # Other experts change a state's direction but hardly its length, while another layer does.
            if abs(growth) > 2 * (1 - self.min_cosine) + (1 - cosine) / 4 + 1e-6:
                return f"at layer {layer} (their lengths differ by {np.expm1(abs(growth)):.1%})"
        return None

    def fault_in_sample(self, found: Comparison, prompt_length: int) -> str | None:
        """As `fault`, but it also finds a short stretch of wrong states in the prompt or the answer."""
        for start, stop in ((0, prompt_length), (prompt_length, len(found.cosines))):
            if stop - start < _FEWEST:
                continue
            for tokens in np.array_split(np.arange(start, stop), max((stop - start) // _STRETCH, 1)):
                cosines = np.median(found.cosines[tokens], axis=0)
                for layer, cosine, floor in zip(self.layer_ids, cosines, self._floors, strict=True):
                    if cosine < _STRETCH_ALLOWANCE * floor:
                        return f"at layer {layer} from token {tokens[0]} on (median cosine {cosine:.3f})"
        return self.fault(found) if len(found.cosines) >= _STRETCH else None
