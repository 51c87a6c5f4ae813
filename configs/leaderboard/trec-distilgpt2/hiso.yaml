# zo-fed simulate --config configs/leaderboard/trec-distilgpt2/hiso.yaml
label: hiso
dataset: trec
large-model: distilbert/distilgpt2
method: hiso
pass-budget: 4800
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 16
lr: 0.00042
