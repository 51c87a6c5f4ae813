# zo-fed simulate --config configs/leaderboard/trec-distilgpt2/fedadam.yaml
label: fedadam
dataset: trec
large-model: distilbert/distilgpt2
method: fedadam
pass-budget: 1600
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 16
lr: 5.3e-05
server-lr: 8.8e-05
