from eagle3pipe.drafts.eagle3.llama import LlamaShape as LLAMA  # noqa: F401  MOVED
