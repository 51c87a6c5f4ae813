# zo-fed simulate --config configs/leaderboard/e2e-distilgpt2/fedavg.yaml
label: fedavg
dataset: e2e
large-model: distilbert/distilgpt2
method: fedavg
pass-budget: 320
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 4
max-new-tokens: 1
lr: 0.006
eval-examples: 100
