"""Triton versions of the operations in `plain`, under the same names.

Only the draft's shape is compiled in. Counts of tokens and rows are plain arguments, marked so that Triton
does not specialise on them: a new batch never compiles anything.
"""

from eagle3pipe.drafts.step.kernels.attention import attend
from eagle3pipe.drafts.step.kernels.elementwise import add_rotate, swiglu
from eagle3pipe.drafts.step.kernels.fp8 import Fp8Matrix
from eagle3pipe.drafts.step.kernels.loss import compare, summarise
from eagle3pipe.drafts.step.kernels.norm import add_norm, normalise
from eagle3pipe.drafts.step.kernels.update import adamw, descend, mirror, nesterov, unfold

# 5,120 rows of Kimi's vocabulary. Fewer would leave multiprocessors idle in the head's backward product.
LOGITS_AT_ONCE = 5120 * 163840

__all__ = [
    "LOGITS_AT_ONCE",
    "Fp8Matrix",
    "adamw",
    "add_norm",
    "add_rotate",
    "attend",
    "compare",
    "descend",
    "mirror",
    "nesterov",
    "normalise",
    "summarise",
    "swiglu",
    "unfold",
]
