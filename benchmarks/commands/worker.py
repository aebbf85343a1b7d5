"""Run one side in this process, and print its call's seconds and its remark: worker.py TASK_AS_JSON"""

import importlib
import json
import sys
import time

import peers
import stages

_MODELS = (
    "transformers.modeling_utils",
    "transformers.modeling_layers",
    "transformers.models.auto.tokenization_auto",
)
# What each side would import during its call. Any other command imports `_MODELS` and our run folder.
_LIBRARIES = {
    **dict.fromkeys(("fit", "share_of_peak", "experiment"), ("hetrlhf.api.fit", *_MODELS)),
    "pool": ("hetrlhf.convex.vcg", "pyarrow.json", "pyarrow.compute"),
    "evaluate": ("hetrlhf.runs.folder", "hetrlhf.metrics.measure", *_MODELS),
    "compare": ("hetrlhf.runs.folder", "hetrlhf.analysis.report", *_MODELS),
    **{f"transformers_{task}": _MODELS for task in ("scores", "training", "samples", "copy")},
    "embeddings": _MODELS,
    "regressions": ("sklearn.linear_model", "pandas", *_MODELS),
    **dict.fromkeys(("pandas_pool", "pandas_pool_and_costs"), ("pandas", "pyarrow.json")),
    "datasets_map": ("datasets", *_MODELS),
}


def work(name: str, *arguments: str) -> None:
    for library in _LIBRARIES.get(name, ("hetrlhf.runs.folder", *_MODELS)):
        importlib.import_module(library)
    start, remark = time.perf_counter(), ""
    if hasattr(stages, name):
        remark = getattr(stages, name)(*arguments)
    elif hasattr(peers, name):
        getattr(peers, name)(*arguments)
    elif status := importlib.import_module("hetrlhf.cli.main").main([name, *arguments]):
        raise SystemExit(status)
    print("\n" + json.dumps([time.perf_counter() - start, remark]))


if __name__ == "__main__":
    work(*json.loads(sys.argv[1]))
