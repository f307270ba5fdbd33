extends: pytorch-examples
shards: 1
