# zo-fed simulate --config configs/leaderboard/e2e-distilgpt2/hiso.yaml
label: hiso
dataset: e2e
large-model: distilbert/distilgpt2
method: hiso
pass-budget: 960
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 4
max-new-tokens: 1
lr: 0.00038
eval-examples: 100
