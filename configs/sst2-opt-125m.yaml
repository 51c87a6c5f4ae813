# zo-fed run --config configs/sst2-opt-125m.yaml
#
# DeComFL's published SST-2 run on OPT-125M.
dataset: sst2
large-model: opt-125m
model-dtype: float16
seed: 365
iterations: 2000
eval-iterations: 25
train-batch-size: 32
test-batch-size: 64
num-clients: 3
num-sample-clients: 2
local-update-steps: 1
num-pert: 5
grad-estimate-method: rge-forward
mu: 0.001
lr: 0.000005
momentum: 0
