# zo-fed run --config configs/wsc-opt-125m.yaml
#
# The WSC row of DeComFL's table for OPT-125M, published as 59.1%. The federation is that of
# sst2-opt-125m.yaml, and the learning rate is calibrated; see docs/decomfl.md.
dataset: wsc
large-model: opt-125m
model-dtype: float16
iterations: 2000
eval-iterations: 100
train-batch-size: 32
num-clients: 3
num-sample-clients: 2
num-pert: 5
mu: 0.001
