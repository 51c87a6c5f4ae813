# zo-fed simulate --config configs/leaderboard/e2e-distilgpt2/fedadam.yaml
label: fedadam
dataset: e2e
large-model: distilbert/distilgpt2
method: fedadam
pass-budget: 320
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 4
max-new-tokens: 1
lr: 0.0015
server-lr: 8.8e-05
eval-examples: 100
