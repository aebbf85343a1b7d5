# Experiment 1 in small, for a CPU: hetrlhf experiment conf/paper/experiment1_small.yaml --out DIR
experiment: 1
title: "Experiment 1 in small: 430 TL;DR comparisons by 5 workers"
data: ../shared/data/comparisons/tldr.jsonl.gz
split: test
seeds: [0, 1, 2]
in_process: true
settings:
  trainer.precision: 32-true  # Pythia's attention overflows the digits of bfloat16
backbones:
  pythia-70m:
    name: EleutherAI/pythia-70m
reward:
  config: conf/paper/reward.yaml
  settings:
    data.top_annotators: 5
    data.balanced: true
    data.grouped: true
    # An epoch is 54 steps, which Appendix J would spend in its warm-up. These are our default rates.
    model.optimizer: {learning_rate: 2.0e-5, head_learning_rate: 3.0e-3, warmup_steps: 10}
variants:
  Naive:
    settings: {model: PooledReward}
  PG: {}
  PL:
    settings: {model.backbone.frozen: 1, model.solver: sgd}
  CG:
    settings: {model: ClusteredReward, model.clusters: 2}
  CL:
    settings: {model: ClusteredReward, model.clusters: 2, model.backbone.frozen: 1, model.solver: sgd}
  Our default:
    config: conf/reward/shared.yaml
