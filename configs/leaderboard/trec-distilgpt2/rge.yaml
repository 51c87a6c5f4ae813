# zo-fed simulate --config configs/leaderboard/trec-distilgpt2/rge.yaml
label: rge
dataset: trec
large-model: distilbert/distilgpt2
method: rge
pass-budget: 4800
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 16
lr: 8.5e-05
