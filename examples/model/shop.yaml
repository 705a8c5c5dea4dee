# @package _global_
# The guide's job: SmolLM2 at the help desk of a bicycle shop.
defaults: [smollm2_135m, _self_]

model:
  public_draft: public-draft  # the draft to beat; Kimi's preset names its own

data:
  path: examples/requests.jsonl
  responses: keep  # the target wrote the logged answers, so they need not be written again
