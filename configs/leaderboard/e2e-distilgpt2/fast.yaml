# zo-fed simulate --config configs/leaderboard/e2e-distilgpt2/fast.yaml
label: fast
dataset: e2e
large-model: distilbert/distilgpt2
method: fast
pass-budget: 960
lr-schedule: linear
eval-iterations: 1000000
max-new-tokens: 1
lr: 4.0
eval-examples: 100
