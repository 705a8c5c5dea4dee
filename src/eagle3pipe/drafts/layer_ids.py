# ruff: noqa: I001
from eagle3pipe.drafts.eagle3.layer_ids import KEY  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.layer_ids import disagreement  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.layer_ids import eagle_config  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.layer_ids import read_layer_ids  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.layer_ids import sglang_layer_ids  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.layer_ids import vllm_layer_ids  # noqa: F401  MOVED
from eagle3pipe.drafts.eagle3.layer_ids import with_layer_ids  # noqa: F401  MOVED
