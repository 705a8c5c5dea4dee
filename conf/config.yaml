# Every other default is in the schema, src/eagle3pipe/settings; docs/settings.md lists them all.
defaults:
  - _self_
  - hardware: auto

# Attempts after a failure, counted since the stage last saved any work. A refusal is never retried.
retries:
  preflight: 3  # only for a hub that is busy or out of reach
  prepare: 1
  fetch: 5
  extract: 3
  train: 3
  export: 1
  evaluate: 1
retry_delay: 10s

# For one attempt. The long stages have no limit: timeouts.stall ends them when they make no progress.
timeouts:
  preflight: 1h
  prepare: 24h
  fetch: null
  extract: null
  train: null
  export: 2h
  evaluate: 12h
