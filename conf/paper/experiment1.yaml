# Experiment 1 (Section 6.1, Figure 2): hetrlhf experiment conf/paper/experiment1.yaml --out DIR
experiment: 1
title: "Experiment 1: reward models on TL;DR comparisons by the top 5 workers"
data: openai/summarize_from_feedback
split: validation
seeds: [0, 1, 2]
backbones:
  GPT-J 6B:
    name: CarperAI/openai_summarize_tldr_sft  # has had its SFT stage
    tokenizer: EleutherAI/gpt-j-6b  # that model comes without one
  Llama 3 8B:
    name: meta-llama/Meta-Llama-3-8B
    sft:
      config: conf/paper/sft.yaml
reward:
  config: conf/paper/reward.yaml
  settings:
    data.top_annotators: 5
    data.balanced: true
    model.backbone.cache_gb: 150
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
    settings: {model.estimator: bayesian}  # or it would choose its head on the rows that are reported
