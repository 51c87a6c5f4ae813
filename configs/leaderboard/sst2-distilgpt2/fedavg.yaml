# zo-fed simulate --config configs/leaderboard/sst2-distilgpt2/fedavg.yaml
label: fedavg
dataset: sst2
large-model: distilbert/distilgpt2
method: fedavg
pass-budget: 1600
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 16
lr: 0.00027
