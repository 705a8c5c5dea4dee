# @package hardware
# What a step with a draft costs in steps without one, by streams and then by draft tokens. These are reports
# of the rtx6kpro wiki, for Kimi's architecture on eight SM120 cards with a patched vLLM and peer-to-peer on.
step_costs:
  "1": {"3": 1.5, "7": 2.0}
  "32": {"3": 1.9, "7": 3.3}
  "128": {"3": 2.3}
