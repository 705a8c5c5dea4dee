"""Triton versions of the operations in `plain`, under the same names.

Only the draft's shape is compiled in. Counts of tokens and rows are plain arguments, marked so that Triton
does not specialise on them: a new batch never compiles anything.
"""

# ruff: noqa: F401

from eagle3pipe.drafts.ops.kernels.attention import attend
from eagle3pipe.drafts.ops.kernels.elementwise import add_rotate, swiglu
from eagle3pipe.drafts.ops.kernels.fp8 import Fp8Matrix
from eagle3pipe.drafts.ops.kernels.loss import loss_and_gradient, target_statistics
from eagle3pipe.drafts.ops.kernels.norm import add_norm, normalise
from eagle3pipe.drafts.ops.kernels.update import adamw, descend, mirror, nesterov, split_gradient

# 5,120 rows of Kimi's vocabulary. Fewer would leave multiprocessors idle in the head's backward product.
LOGITS_AT_ONCE = 5120 * 163840
