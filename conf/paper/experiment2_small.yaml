# Experiment 2 in small, for a CPU: hetrlhf experiment conf/paper/experiment2_small.yaml --out DIR
experiment: 2
title: "Experiment 2 in small: SQuALITY's three axes, aggregated on TL;DR posts"
data: ../shared/data/ratings/squality.jsonl
prompts: ../shared/data/comparisons/tldr.jsonl.gz
alphas: [-.inf, -1, 0, 1, .inf]
alpha_unit: 16.67  # these ratings span 100 points where the paper's span 6
judged: 16
max_new_tokens: 32
in_process: true
backbone:
  name: HuggingFaceTB/SmolLM2-135M
  sft:
    config: conf/paper/sft.yaml
    settings:
      data: {path: "${prompts}", batch_size: 8}
      model.backbone.max_length: 192
      model.optimizer: {learning_rate: 2.0e-4, warmup_steps: 10}
      trainer: {max_steps: 50, limit_test_batches: 2}
reward:
  config: conf/reward/axes.yaml
  settings:
    data.validation_share: 0.2
    # These ratings come without the stories, so an encoder that reads the summary alone loses nothing.
    model.backbone: {name: sentence-transformers/all-MiniLM-L6-v2, frozen: 1}
ppo:
  config: conf/paper/ppo.yaml
  settings:
    data.batch_size: 3
    model.backbone.max_length: 128
    model.rollout: {samples: 8, max_new_tokens: 32}
    model.update: {epochs: 2, minibatches: 1}
    model.optimizer.learning_rate: 1.5e-4
    model.kl.beta: 0.5
    trainer.max_steps: 20
# Invented posts, written by a language model.
posts:
  - "SUBREDDIT: r/Advice\nTITLE: My neighbour's dog barks all night\nPOST: I moved into a new flat in March. The man next door works night shifts and leaves his dog alone, and it barks until about four in the morning. I left a polite note two weeks ago and nothing changed. I have exams next month and can barely stay awake in class. I don't want to get him evicted, but I am thinking of calling the landlord.\nTL;DR:"
  - "SUBREDDIT: r/personalfinance\nTITLE: Pay off my car or keep my savings?\nPOST: I am 27 and have $9,000 saved. I still owe $6,500 on my car at 7% interest. My company has just announced layoffs for the spring, and I don't know whether my team is safe. My brother says I should clear the loan today, but that would leave me with about one month of rent and bills.\nTL;DR:"
  - "SUBREDDIT: r/relationships\nTITLE: My sister [31F] planned her wedding on my [24F] graduation day\nPOST: I told my family the date of my graduation a year ago. Last week my sister booked her wedding for the same day, three hours away, because the venue was cheaper. My parents say a wedding matters more and that I am being selfish. I am the first in the family to finish university, and I really wanted them there.\nTL;DR:"
