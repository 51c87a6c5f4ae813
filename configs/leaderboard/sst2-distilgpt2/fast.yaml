# zo-fed simulate --config configs/leaderboard/sst2-distilgpt2/fast.yaml
label: fast
dataset: sst2
large-model: distilbert/distilgpt2
method: fast
pass-budget: 4800
lr-schedule: linear
eval-iterations: 1000000
lr: 1.0
