# zo-fed simulate --config configs/leaderboard/trec-distilgpt2/fedadagrad.yaml
label: fedadagrad
dataset: trec
large-model: distilbert/distilgpt2
method: fedadagrad
pass-budget: 1600
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 16
lr: 5.3e-05
server-lr: 0.0007
