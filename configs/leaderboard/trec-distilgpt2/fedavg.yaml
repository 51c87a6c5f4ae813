# zo-fed simulate --config configs/leaderboard/trec-distilgpt2/fedavg.yaml
label: fedavg
dataset: trec
large-model: distilbert/distilgpt2
method: fedavg
pass-budget: 1600
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 16
lr: 0.00085
