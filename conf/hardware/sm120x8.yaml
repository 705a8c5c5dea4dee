# Eight 96 GB SM120 cards, such as the RTX PRO 6000 Blackwell, on PCIe.
# With until=preflight, a job for them can be judged from any machine.
defaults:
  - /step_costs/kimi_on_sm120x8
  - _self_

name: sm120x8
gpus: 8
gpu_memory: 95GiB  # a little of the nominal 96 is never available
capability: "12.0"
env:
  NCCL_P2P_DISABLE: auto  # preflight tries it: with IOMMU or ACS on, the first all-reduce over PCIe can hang
