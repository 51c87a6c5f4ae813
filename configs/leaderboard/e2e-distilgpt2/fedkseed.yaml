# zo-fed simulate --config configs/leaderboard/e2e-distilgpt2/fedkseed.yaml
label: fedkseed
dataset: e2e
large-model: distilbert/distilgpt2
method: fedkseed
pass-budget: 960
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 4
local-update-steps: 4
max-new-tokens: 1
lr: 2.9e-05
eval-examples: 100
