# zo-fed simulate --config configs/leaderboard/sst2-distilgpt2/fzoo.yaml
label: fzoo
dataset: sst2
large-model: distilbert/distilgpt2
method: fzoo
pass-budget: 4800
lr-schedule: linear
eval-iterations: 1000000
train-batch-size: 16
lr: 0.00092
