extends: torchbench
unittest: [test.py, -k, "phlippe_resnet_*_{{ device }}"]
shards: 1
