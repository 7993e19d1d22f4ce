"""Writes plain values as the file that a name calls for, whole or damaged at random."""

import copy
import csv
import io
import json
import pickle
import re

import pyarrow
import pyarrow.parquet
import yaml

_SCALARS = [
    *(None, True, 0, -1, 1.5, 1e308, -1e308, 5e-324, float("nan"), float("inf"), 2**63, 10**400),
    *("", " ", "7", "²", "-", ".", "..", "a/", "\0", "\ud800", "İ\r\n", "a" * 300, "é " * 3000, "9" * 5000),
]
_VALUES = [*_SCALARS, [], {}, [[]], [None], [{}], ["a", "b"], {"a": 1}, [1, 2, 3, 4], [[0, 10**30]], {"names": [1]}]
_MARK = "MARK"
"""Stands for text that no serialiser would write, until the file is written."""
_ALIASES = "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else 'x'] * 9)}]\n" for n in range(12))
_MERGES = "".join(f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}' if n else '{x: 1}'] * 9)}]}}\n" for n in range(12))
_TAGS = [
    "&a [*a]",
    "!!int ''",
    "!!bool x",
    "!!timestamp x",
    "2001-02-30",
    "!!set {a}",
    "!!binary YQ==",
    "0x" + "f" * 5000,
]
_ENTITIES = "".join(f'<!ENTITY a{n} "{(f"&a{n - 1};" if n else "x") * 9}">' for n in range(12))
_STARTS = {
    ".xml": [
        f"<!DOCTYPE a [{_ENTITIES}]><a>&a11;</a>",
        *(f'<?xml version="1.0" encoding="{e}"?>' for e in ("x", "gbk")),
    ],
    ".p": [
        b"]r\xff\xff\xff\x0f",  # Asks for a memo of 2**28 places.
        b"\x96" + (2**32).to_bytes(8, "little"),  # An array of that many bytes.
        b"}N" + b"2\x86" * 64 + b"Ns",  # A key of 2**64 parts to hash.
    ],
}


def written(name, value):
    if isinstance(value, bytes | str) and not name.endswith((".json", ".yaml", ".p")):
        return value if isinstance(value, bytes) else value.encode()
    if name.endswith(".p"):
        return pickle.dumps(value, 2)
    if name.endswith(".yaml"):
        return yaml.safe_dump(value, width=10**6).encode()
    if name.endswith(".json"):
        return json.dumps(value).encode()
    if name.endswith(".jsonl"):
        return "".join(json.dumps(row) + "\n" for row in value).encode()
    if name.endswith(".parquet"):
        table, file = pyarrow.Table.from_pylist(value["rows"]), io.BytesIO()
        notes = dict.fromkeys(("huggingface", "vlp"), json.dumps(value["notes"]))
        pyarrow.parquet.write_table(table.replace_schema_metadata(notes), file)
        return file.getvalue()
    text = io.StringIO()
    csv.writer(text, delimiter="," if name.endswith(".csv") else "\t").writerows(value)
    return text.getvalue().encode()


def damaged(name, value, random):
    if isinstance(value, list | dict) and random.random() < 0.7:
        return _with_other_values(name, value, random)
    data = written(name, value)
    for _ in range(random.choice((1, 1, 3))):
        data = _with_other_bytes(name, data, random)
    return data


def _with_other_bytes(name, data, random):
    at = random.randrange(len(data) + 1)
    piece = data[at : at + random.randrange(1, 4)]  # Repeated, it finds work that grows faster than a line does.
    word = random.choice(list(re.finditer(rb"[\w.]+|$", data)))
    other = str(random.choice(_SCALARS)).encode(errors="surrogatepass")
    start = random.choice(_STARTS.get(name[name.rfind(".") :], [b"\xff\xfe", b"\0\0", b"\xef\xbb\xbf"]))
    return random.choice(
        [
            data[:at],
            data[:at] + data[at + random.randrange(20) :],
            *[data[:at] + random.randbytes(1) + data[at + 1 :]] * 2,
            *[data[: word.start()] + other + data[word.end() :]] * 3,
            data[:at] + piece * (100 if b"\n" in piece or b"\r" in piece else 10_000) + data[at:],
            (start if isinstance(start, bytes) else start.encode()) + data,
        ]
    )


def _with_other_values(name, value, random):
    while True:
        root = [copy.deepcopy(value)]
        for _ in range(random.choice((1, 1, 2))):
            parent, key = random.choice(list(_places(root)))
            if parent is not root and random.random() < 0.2:
                del parent[key]
            else:
                parent[key] = _MARK if random.random() < 0.15 else copy.deepcopy(random.choice(_VALUES))
        try:
            return _with_mark_replaced(name, written(name, root[0]), random)
        except (TypeError, ValueError, KeyError, AttributeError, OverflowError, csv.Error, pyarrow.ArrowException):
            continue  # The format cannot hold that.


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def _with_mark_replaced(name, data, random):
    # Some depths are too great for the parser, and some only for what comes after it.
    depth, mark = random.choice((600, random.randrange(900, 1000), 5000)), _MARK.encode()
    nested = b"[" * depth + b"]" * depth
    if name.endswith(".p"):
        doubled = b"]" + b"2\x86" * 64
        return data.replace(b"X\4\0\0\0" + mark, random.choice((b"]" * depth + b"a" * (depth - 1), doubled)))
    if name.endswith(".yaml") and mark in data:
        start, other = random.choice([(_ALIASES, "*a11"), (_MERGES, "*a11"), *(("", tag) for tag in _TAGS)])
        return start.encode() + data.replace(mark, nested if random.random() < 0.02 else other.encode())
    return data if name.endswith(".parquet") else re.sub(b'"?%b"?' % mark, nested, data)
