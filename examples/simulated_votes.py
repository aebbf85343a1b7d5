"""Write votes.csv, in which two groups of simulated annotators compare travel plans, and prompts.csv."""

import csv
from pathlib import Path

from hetrlhf.feedback.simulate import Simulation, simulate

simulated = simulate(Simulation(annotators=20, labels=30, clusters=2, rank=3, prompts=48))
tables = {
    "votes.csv": simulated.rows,
    "prompts.csv": [{"prompt": prompt} for prompt in simulated.feedback.prompts],
}
for name, rows in tables.items():
    with Path(name).open("x", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
