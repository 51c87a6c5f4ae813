# zo-fed simulate --config configs/leaderboard/sst2-distilgpt2/rge.yaml
label: rge
dataset: sst2
large-model: distilbert/distilgpt2
method: rge
pass-budget: 4800
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 16
lr: 0.00011
