# zo-fed run --config configs/sst2-opt-125m-fast.yaml
#
# The same task and model as sst2-opt-125m.yaml, with Gauss-Newton steps and no rate to choose.
dataset: sst2
large-model: opt-125m
model-dtype: float16
method: fast
iterations: 100
eval-iterations: 10
