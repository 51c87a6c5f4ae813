# zo-fed simulate --config configs/leaderboard/e2e-distilgpt2/fedadagrad.yaml
label: fedadagrad
dataset: e2e
large-model: distilbert/distilgpt2
method: fedadagrad
pass-budget: 320
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 4
max-new-tokens: 1
lr: 0.0015
server-lr: 0.0028
eval-examples: 100
