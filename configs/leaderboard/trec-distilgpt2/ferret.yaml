# zo-fed simulate --config configs/leaderboard/trec-distilgpt2/ferret.yaml
label: ferret
dataset: trec
large-model: distilbert/distilgpt2
method: ferret
pass-budget: 1600
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 16
lr: 0.00085
