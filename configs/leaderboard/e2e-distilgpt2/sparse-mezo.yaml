# zo-fed simulate --config configs/leaderboard/e2e-distilgpt2/sparse-mezo.yaml
label: sparse-mezo
dataset: e2e
large-model: distilbert/distilgpt2
method: sparse-mezo
pass-budget: 960
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 4
max-new-tokens: 1
lr: 0.0028
eval-examples: 100
