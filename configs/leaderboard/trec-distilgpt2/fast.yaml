# zo-fed simulate --config configs/leaderboard/trec-distilgpt2/fast.yaml
label: fast
dataset: trec
large-model: distilbert/distilgpt2
method: fast
pass-budget: 4800
lr-schedule: linear
eval-iterations: 1000000
lr: 4.0
