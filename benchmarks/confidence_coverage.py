"""How often the default 95% confidence set holds the true head of a simulated annotator.

python benchmarks/confidence_coverage.py [--runs 1000] [--dimensions 5 20 64]
"""

import argparse

import torch

from hetrlhf.convex import fit_ellipsoid

LABELS = (50, 200, 1000, 5000)
MARGINS = (
    0.3,
    1.0,
    2.3,
)  # standard deviations of the true logit; at 2.3 the true head is right 80% of the time


def covered(labels: int, dimension: int, margin: float) -> bool:
    """One annotator, on features whose variances fall off as 1 / rank."""
    scales = torch.arange(1, dimension + 1).double().rsqrt()
    differences, truth = torch.randn(labels, dimension).double() * scales, torch.randn(dimension).double()
    truth *= margin / (truth * scales).norm()
    return bool(fit_ellipsoid(differences, (differences @ truth).sigmoid().bernoulli()).contains(truth))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--dimensions", type=int, nargs="+", default=[5, 20, 64])
    arguments = parser.parse_args()
    print("| dimension | logit sd |", " | ".join(f"{labels:,} labels" for labels in LABELS), "|")
    for dimension in arguments.dimensions:
        torch.manual_seed(dimension)
        for margin in MARGINS:
            hits = [
                sum(covered(labels, dimension, margin) for _ in range(arguments.runs)) for labels in LABELS
            ]
            cells = " | ".join(f"{count / arguments.runs:.1%}" for count in hits)
            print(f"| {dimension} | {margin} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
