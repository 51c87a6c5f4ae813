# zo-fed simulate --config configs/leaderboard/trec-distilgpt2/fzoo.yaml
label: fzoo
dataset: trec
large-model: distilbert/distilgpt2
method: fzoo
pass-budget: 4800
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 16
lr: 0.0034
