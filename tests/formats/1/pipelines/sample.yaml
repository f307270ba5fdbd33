source: {path: suite}
pytest: []
retries: 0
shards: 2
baseline: known.yaml
timeout: {test: 5m}
