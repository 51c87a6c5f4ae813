# zo-fed simulate --config configs/leaderboard/trec-distilgpt2/sparse-mezo.yaml
label: sparse-mezo
dataset: trec
large-model: distilbert/distilgpt2
method: sparse-mezo
pass-budget: 4800
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 16
lr: 0.0022
