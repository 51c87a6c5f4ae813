# zo-fed simulate --config configs/leaderboard/sst2-distilgpt2/fedadam.yaml
label: fedadam
dataset: sst2
large-model: distilbert/distilgpt2
method: fedadam
pass-budget: 1600
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 16
lr: 6.7e-05
server-lr: 2.2e-05
