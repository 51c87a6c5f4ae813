# zo-fed run --config configs/cb-opt-125m.yaml
#
# The CB row of DeComFL's table for OPT-125M, published as 74.3%. The federation is that of
# sst2-opt-125m.yaml, and the learning rate is calibrated; see docs/decomfl.md.
dataset: cb
large-model: opt-125m
model-dtype: float16
iterations: 2000
eval-iterations: 100
train-batch-size: 32
num-clients: 3
num-sample-clients: 2
num-pert: 5
mu: 0.001
