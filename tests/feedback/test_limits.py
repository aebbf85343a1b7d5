"""Input past a limit is refused quickly and in little memory. Damaged input never crashes a reader."""

import gzip
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetrlhf import InputError
from hetrlhf.feedback.io import cells, formats
from hetrlhf.feedback.read import read_feedback
from tests.feedback.test_read import FILES

CAPPED = """
import resource, sys
from hetrlhf import InputError
from hetrlhf.feedback.read import read_feedback
import pyarrow.compute, pyarrow.json
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
try:
    read_feedback(sys.argv[1])
except InputError as error:
    print(error)
"""


def swollen(start, filler):
    """Two gigabytes, as two megabytes of gzip."""
    return gzip.compress(start.encode()) + gzip.compress(filler.encode() * (10**7 // len(filler))) * 200


def ranking(size):
    return "prompt,response,annotator,rank\n" + "".join(f"p,{at},a,{at}\n" for at in range(size))


OVERSIZED = {
    "line.jsonl.gz": (lambda: swollen('{"prompt": "', "x"), "line 1: over the limit of 32,000,000"),
    "line.csv.gz": (lambda: swollen("prompt\n", "x"), "line 2: over the limit of 32,000,000"),
    "field.csv.gz": (lambda: swollen('prompt\n"', "x" * 999 + "\n"), "line 2: a quoted field is broken"),
    "array.json.gz": (lambda: swollen("[", '{"prompt": "p"},'), "a JSON array is limited to"),
    "text.csv": (lambda: "prompt\n" + "x" * 20_000_000, "line 2: 'prompt' has 20,000,000 characters"),
    "deep.jsonl": (lambda: '{"a":' * 2_000_000, "line 1: not valid JSON"),
    "deep.json": (lambda: "[" * 2_000_000 + "]" * 2_000_000, "line 1: not valid JSON"),
    "deep_among_flat.jsonl": (
        lambda: '{"prompt": "p"}\n' * 20_000 + '{"prompt":' + "[" * 500_000 + "]" * 500_000 + "}",
        "line 20001: not valid JSON",
    ),
    "wide.csv": (lambda: ",".join(f"c{at}" for at in range(500_000)), "500,000 columns are over the limit"),
    "wide.jsonl": (
        lambda: "".join(f'{{"c{at}": 1}}\n' for at in range(99_000)),
        "columns are over the limit",
    ),
    "ragged.csv": (
        lambda: ranking(5_000) + "".join(f"q{at},x,a,1\n" for at in range(50_000)),
        "over the limit of 200,000,000 cells",
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize("name", OVERSIZED)
def test_refusal_takes_under_half_a_gigabyte_and_twenty_seconds(name, tmp_path):
    make, message = OVERSIZED[name]
    content = make()
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    done = subprocess.run([sys.executable, "-c", CAPPED, tmp_path / name], capture_output=True, text=True)
    assert message in done.stdout, done.stderr


SEEDS = FILES | {
    "ratings.csv": b"prompt;response;annotator;style;split\np;x;a;3,5;train\np;y;b;40%;test\n",
    "rankings.jsonl": b'{"prompt":"p","response":"x","annotator":7,"rank":1}\n' * 2,
    "chat.jsonl": json.dumps(
        {side: [{"role": r, "content": r} for r in ("user", "assistant")] for side in ("chosen", "rejected")}
    ).encode(),
    "tldr.json": b'{"info":{"post":"p"},"summaries":[{"text":"a"},{"text":"b"}],"choice":0,"worker":"w"}',
}
PIECES = st.sampled_from([*'",;\t\n\r{}[]:\\\0-e', "null", "1e999", "\\ud800", "true", "[]", "{}", ""])
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 9), PIECES.map(str.encode) | st.binary(max_size=2)), max_size=4
)


def edited(content, edits):
    for place, removed, inserted in edits:
        at = int(place * len(content))
        content = content[:at] + inserted + content[at + removed :]
    return content


@settings(max_examples=600)
@given(st.sampled_from(sorted(SEEDS)), EDITS)
def test_a_damaged_file_is_read_or_named(tmp_path_factory, name, edits):
    path = tmp_path_factory.getbasetemp() / f"damaged_{name}"
    path.write_bytes(edited(SEEDS[name], edits))
    try:
        feedback = read_feedback(path)
    except InputError as error:
        assert path.name in str(error)
    else:
        assert len(feedback) and (feedback.prompt == feedback.item_prompt[feedback.items[:, :1]].T).all()


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "x", "1", "user", "a"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "content", "text", "post", "axes"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.sampled_from(["rankings.jsonl", "chat.jsonl", "tldr.json", "a.jsonl"]), st.data())
def test_a_cell_of_any_type_is_read_or_named(name, data):
    row = json.loads(SEEDS[name].splitlines()[0])
    column = data.draw(st.sampled_from([*row, "split", "extra"]))
    try:
        assert len(read_feedback([row | {column: data.draw(VALUES)}])) == 1
    except InputError as error:
        assert str(error).startswith("the data")


@settings(max_examples=300)
@given(EDITS)
def test_uniform_lines_are_read_as_any_others_are(tmp_path_factory, edits):
    row = b'{"prompt": "2020-01-01", "response": "\\u00e9%d", "annotator": 7, "style": 0.%d5}\n'
    path = tmp_path_factory.getbasetemp() / "uniform.jsonl"
    path.write_bytes(edited(b"".join(row % (at, at) for at in range(4)), edits))

    def read(many_lines):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(formats, "_MANY_LINES", many_lines)
            try:
                return repr(read_feedback(path))
            except InputError as error:
                return str(error)

    assert read(1) == read(10**9)


@given(st.decimals(-(10**6), 10**6, places=2), st.sampled_from(".,"), st.booleans())
def test_a_number_is_read_as_written(value, point, percent):
    written = f" {value}{' %' * percent}".replace(".", point)
    assert cells.number(written) == pytest.approx(float(value) / (100 if percent else 1))
