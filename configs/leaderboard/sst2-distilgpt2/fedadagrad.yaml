# zo-fed simulate --config configs/leaderboard/sst2-distilgpt2/fedadagrad.yaml
label: fedadagrad
dataset: sst2
large-model: distilbert/distilgpt2
method: fedadagrad
pass-budget: 1600
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 16
lr: 6.7e-05
server-lr: 0.00017
