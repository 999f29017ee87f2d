"""Data as it is published: each format, several paths, and a data set's folder."""

import bz2
import contextlib
import csv
import gzip
import io
import json
import lzma
import re
import shlex
import struct
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmoe.data import text
from jaxmoe.data.config import DataConfig
from jaxmoe.data.readers import read_entries
from jaxmoe.errors import UsageError
from jaxmoe.experiments.config import parse_override
from tests.data.corpora import (
    conversation,
    in_order,
    json_lines,
    labels_of,
    load,
    word_tokenizer,
    write,
)

DOCS = ['One, "two";\n\nthree\tfour.', "Ελληνικά 日本語 🙂", "007", "NA", "The last document]"]
RECORDS = [{"id": number, "text": doc} for number, doc in enumerate(DOCS)]


def delimited(records, delimiter=","):
    writer = csv.DictWriter(out := io.StringIO(), list(records[0]), delimiter=delimiter)
    writer.writeheader()
    for record in records:
        writer.writerow({k: json.dumps(v) if isinstance(v, list) else v for k, v in record.items()})
    return out.getvalue().encode()


def parquet(records):
    pq.write_table(pa.Table.from_pylist(records), out := io.BytesIO())
    return out.getvalue()


def arrow(records, writer=pa.ipc.new_stream):
    table = pa.Table.from_pylist(records)
    with writer(out := io.BytesIO(), table.schema) as stream:
        stream.write_table(table, 100)
    return out.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


FORMATS = {
    "a.jsonl": lambda records: json_lines(records).encode(),
    "chat.jl": lambda records: json_lines(records).encode(),
    "train.jsonl.aa": lambda records: json_lines(records).encode(),
    "lines.json": lambda records: json_lines(records).encode(),
    "a.json": lambda records: json.dumps(records).encode(),
    "array.jsonl": lambda records: json.dumps(records, indent=1).encode(),
    "indented.JSON": lambda records: json.dumps(records, indent=2).encode("utf-16"),
    "objects.json": lambda records: "\n".join(json.dumps(r, indent=2) for r in records).encode(),
    "a.csv": delimited,
    "excel.csv": lambda records: b"\xef\xbb\xbfsep=;\r\n" + delimited(records, ";") + b";\r\n",
    "spaced.csv": lambda records: re.sub(rb"(?m)^(id|\d),", rb"\1, ", delimited(records)),
    "a.tsv": lambda records: delimited(records, "\t"),
    "a.parquet": parquet,
    "a.arrow": arrow,
    "a.feather": lambda records: arrow(records, pa.ipc.new_file),
    "a.jsonl.zst": lambda records: b"".join(zstd(json_lines([r]).encode()) for r in records),
    "a.csv.xz": lambda records: lzma.compress(delimited(records)),
    "a.json.bz2": lambda records: bz2.compress(json.dumps(records).encode()),
    "a.tsv.gz": lambda records: gzip.compress(delimited(records, "\t"), mtime=0),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_text_and_counts_a_null(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text, "CHUNK", 7)
    said, records = [], [{"id": 9, "text": None}, *RECORDS]
    assert in_order(load(write(tmp_path, name, FORMATS[name](records)), say=said.append)) == (
        labels_of(DOCS)
    )
    assert said[0].endswith(f" file: {name}") and "Left out 1 empty document" in said[1]


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.parquet", "a.arrow"])
def test_each_format_holds_ids_and_conversations(tmp_path, name):
    ids = [{"input_ids": [1, 3, 4, 2], "labels": [-100, -100, 4, 2]}]
    assert in_order(load(write(tmp_path, name, FORMATS[name](ids)), batch_size=1)) == [-100, 4, 2]
    path = write(tmp_path, name, FORMATS[name]([conversation("a", "b")]))
    assert in_order(load(path, **word_tokenizer(tmp_path))) == [-100, -100, -100, 4, 2]


def test_one_indented_object_is_a_record(tmp_path):
    path = write(tmp_path, "a.json", json.dumps(conversation("a", "b"), indent=2))
    assert in_order(load(path, **word_tokenizer(tmp_path))) == [-100, -100, -100, 4, 2]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_json_column_gives_its_values(tmp_path, name):
    # `datasets` uses Arrow's JSON type if `content` is sometimes a string, sometimes a list.
    parts = [{"type": "text", "text": "b"}]
    content = pa.array([json.dumps("a"), json.dumps(parts)], pa.json_())
    turns = pa.StructArray.from_arrays([["user", "assistant"], content], ["role", "content"])
    table = pa.table({"messages": pa.ListArray.from_arrays([0, 2], turns)})
    writer = pq.ParquetWriter if name == "a.parquet" else pa.ipc.new_stream
    with writer(path := tmp_path / name, table.schema) as out:
        out.write_table(table)
    ((_, record),) = read_entries(path, path.suffix[1:], DataConfig(), 3)
    assert record == conversation("a", parts)
    ((_, record),) = read_entries(path, path.suffix[1:], DataConfig(), 2)
    assert record == conversation('"a"', json.dumps(parts))


def megatron(folder, documents, dtype="<u2", code=8):
    """Write Megatron's files. Each document is a list of sequences."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    pointers = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    edges = np.cumsum([0, *map(len, documents)]).astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(edges))
    write(folder, "web.idx", header + lengths.tobytes() + pointers.tobytes() + edges.tobytes())
    return write(folder, "web.bin", np.concatenate(sequences).tobytes())


@pytest.mark.parametrize("given", ["web", "web.bin", "web.idx", "web.*", ""])
@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4)])
def test_megatron_files_by_any_of_their_names(tmp_path, given, dtype, code):
    megatron(tmp_path, [[[5, 6], [7, 2]], [[8, 9, 2]]], dtype, code)
    data = load(tmp_path / given, eos_id=2, batch_size=1)
    assert in_order(data) == [6, 7, 2, 8, 9, 2]
    assert in_order(data, "segments") == [0, 0, 0, 1, 1, 1]


def test_megatron_documents_without_end_tokens_follow_the_index(tmp_path):
    path = megatron(tmp_path, [[[5, 6], [7]], [[8, 9]]])
    data = load(path, batch_size=1)
    assert (in_order(data, "tokens"), in_order(data)) == ([5, 6, 8], [6, 7, 9])
    first, same, other = in_order(data, "segments")
    assert first == same != other
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(UsageError, match=r"has 8 bytes, but web\.idx describes 10"):
        load(path)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
def test_a_flat_file_shows_its_type(tmp_path, dtype):
    ids, said = np.arange(1000, 1040), []
    path = write(tmp_path, "train.bin", ids.astype(dtype).tobytes())
    assert in_order(load(path, vocab_size=50257, say=said.append)) == ids[1:].tolist()
    assert said == [f"Read 1 {dtype} bin file: train.bin"]


def test_a_flat_file_with_a_header_or_a_named_type(tmp_path):
    ids, header = np.arange(40), np.r_[20240520, 1, 40, np.zeros(253)].astype("<i4").tobytes()
    path = write(tmp_path, "a.bin", header + ids.astype("<u2").tobytes())
    assert in_order(load(path)) == ids[1:].tolist()
    path = write(tmp_path, "b.bin", ids.astype("u1").tobytes())
    assert in_order(load(path, token_dtype="uint8")) == ids[1:].tolist()


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
BROKEN = {
    "pointer.txt": (POINTER, "Git LFS pointer"),
    "pointer.parquet": (POINTER, "Git LFS pointer"),
    "pointer.bin": (POINTER, "Git LFS pointer"),
    "chat.dat": (json_lines([conversation("a", "b")]), "looks like JSON"),
    "a.csv": ("id,body\n1,a\n", "line 1: no column 'text' among ['id', 'body']"),
    "b.csv": ('text\n"a\nb"\nc, d\n', "line 4: 2 fields, but the header has 1"),
    "c.csv": ('text\n"never closed\n', "line 2: unexpected end of data"),
    "d.csv": ("id,text\n1,\n2,\n", "is empty, with only 2 empty documents"),
    "a.tsv": ('id\ttext\n1\t"Hi\n2\tho\n3\tA pipe of 12"\n', "line 2: a field opens with"),
    "b.tsv": ('text\n"Hi\nho\nA pipe of 12"\n', "may be one row or 3"),
    "a.json": (json.dumps(RECORDS)[:-1], "record 5: no comma or ]"),
    "b.json": (json.dumps(RECORDS)[:-5], "record 5: not JSON"),
    "c.json": (json.dumps(RECORDS) * 2, "more text after its JSON array"),
    "a.parquet": (parquet(RECORDS)[:-9], "not an intact Parquet file"),
    "b.parquet": (parquet([{"body": "a"}]), "row 1: no key 'text' among ['body']"),
    "a.arrow": (arrow(RECORDS)[:-40], "not an intact Arrow file"),
    "a.txt.zst": (zstd(b"some text " * 99)[:-4], "damaged zstd"),
    "a.txt.xz": (lzma.compress(b"some text")[:-4], "damaged xz"),
    "a.txt.bz2": (bz2.compress(b"some text")[:-8], "damaged bz2"),
    "a.jsonl": ('{"input_ids": [1, 256]}', "line 1: token 256 at position 1 is outside"),
    "b.jsonl": ('{"input_ids": [[1], 2]}', "not a list of integers"),
    "c.jsonl": ('{"input_ids": [1, 2], "labels": [2]}', "labels has 1 entries"),
    "d.jsonl": ('{"input_ids": [1, 2], "labels": [2, -100]}', "unshifted"),
    "e.jsonl": ('{"input_ids": [1, 2], "labels": [-100, -100]}', "has no scored token"),
    "f.jsonl": ('{"text": "a"}\n{"input_ids": [1]}', "line 2 holds token ids, but"),
    "g.jsonl": (json_lines([conversation("a", "b")]), "line 1: The tokenizer has no chat template"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_place_and_cause(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(UsageError, match=re.escape(message)):
        load(write(tmp_path, name, content))


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.parquet", "a.arrow", "a.jsonl.zst"])
@settings(max_examples=40)
@given(at=st.integers(0, 999), noise=st.binary(min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, name, at, noise):
    content = FORMATS[name](RECORDS)
    at %= len(content)
    path = write(tmp_path_factory.mktemp("data"), name, content[:at] + noise + content[at + 1 :])
    with contextlib.suppress(UsageError):
        assert all(0 <= token < 256 for token in in_order(load(path)))


def test_several_paths_and_globs_are_read_in_order_and_once(tmp_path):
    for name in ("b", "a", "deep/c", "held"):
        write(tmp_path, f"{name}.jsonl", json_lines([{"text": f"text of {name}"}]))
    paths = [tmp_path / "b.jsonl", tmp_path / "**/*.jsonl"]
    data = load(paths, eval_path=str(tmp_path / "held.jsonl"))
    assert in_order(data) == labels_of(["text of b", "text of a", "text of deep/c"])
    with pytest.raises(UsageError, match=r"\*\.csv does not exist"):
        load(tmp_path / "*.csv")


CARD = """---
configs:
- config_name: other
  data_files: other.jsonl
- config_name: default
  data_files:
  - {split: train, path: "first-*"}
  - {split: validation, path: [second.jsonl]}
---
"""
LAYOUTS = {
    "names": ["train.jsonl", "validation.jsonl", "test.jsonl"],
    "hub": [f"data/{split}-00000-of-00001.parquet" for split in ("train", "validation", "test")],
    "saved": [f"{split}/data-00000-of-00001.arrow" for split in ("train", "validation", "test")],
    "card": ["first-0.jsonl", "second.jsonl", "other.jsonl"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_data_sets_folder_trains_on_one_split_and_holds_out_another(tmp_path, layout):
    docs, said = ["The text to train on.", "To validate.", "To test."], []
    for name, doc in zip(LAYOUTS[layout], docs, strict=True):
        write(tmp_path, name, FORMATS[f"a.{name.rpartition('.')[2]}"]([{"text": doc}]))
    for name in ("LICENSE", "load.py", "dataset_dict.json", "train/state.json"):
        write(tmp_path, name, "{}")
    write(tmp_path, "README.md", CARD if layout == "card" else "# A data set")
    data = load(tmp_path, holdout=0.05, say=said.append)
    (held,) = data.eval_batches()
    assert in_order(data) == labels_of(docs[:1]) and data.train_rows == data.train.rows
    assert np.asarray(held["labels"])[np.asarray(held["mask"])].tolist() == labels_of(docs[1:2])
    assert "Skipped 6 files" in said[0] and "LICENSE" in said[0]
    assert said[1].endswith(LAYOUTS[layout][0].rpartition("/")[2])


def test_a_folder_of_source_code_is_no_data_set(tmp_path):
    names = ["README.md", "test/a.c", "test_a.py", "train.c", "train.py"]
    for name in names:
        write(tmp_path, name, name)
    assert in_order(load(tmp_path)) == labels_of(names)


def test_a_card_with_several_subsets_needs_a_choice(tmp_path):
    write(tmp_path, "README.md", CARD.replace("default", "second"))
    with pytest.raises(UsageError, match="lists 2 subsets and no default"):
        load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.parquet", "a.arrow", "a.jsonl.zst"])
def test_memory_does_not_follow_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setenv("JAXMOE_CACHE", str(tmp_path / "cache"))

    def peak(count):
        records = [{"text": f"{number} " + "word " * 2000} for number in range(count)]
        path = write(tmp_path, name, FORMATS[name](records))
        tracemalloc.start()
        try:
            load(path)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(4000) < 1.2 * peak(400)


def test_one_refusal_gives_the_flag_that_leaves_out_every_binary_file(tmp_path):
    for name in ("__pycache__/a.pyc", "logo.PNG", "lib.so", "it's [1]", "core.dat", "old.log"):
        write(tmp_path, name, b"\x7fELF\x02\x01\0\0")
    kept = [write(tmp_path, name, f"The text of {name}") for name in ("a.py", "notes.dat")]
    with pytest.raises(UsageError, match="every binary file") as error:
        load(tmp_path, exclude=["*.log"])
    (flag,) = shlex.split(str(error.value).partition("--set ")[2])
    key, patterns = parse_override(flag)
    assert key == "data.exclude" and {"*.log", "*.pyc", "*.PNG", "*.so"} < set(patterns)
    assert load(tmp_path, exclude=patterns).fingerprint == load(kept).fingerprint
