# zo-fed simulate --config configs/leaderboard/trec-distilgpt2/fedkseed.yaml
label: fedkseed
dataset: trec
large-model: distilbert/distilgpt2
method: fedkseed
pass-budget: 4800
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 16
local-update-steps: 4
lr: 1.8e-05
