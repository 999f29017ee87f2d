"""Files and tokenizers that the tests of data share."""

import json

import numpy as np
import tokenizers

from jaxmoe.data.chat import Chat
from jaxmoe.data.config import DataConfig
from jaxmoe.data.sources import load_dataset
from jaxmoe.data.tokenizer import BYTES, load_tokenizer, read_tokenizer_files
from jaxmoe.data.vocabulary import Vocabulary

WORDS = ["<pad>", "<s>", "</s>", "a", "b", "c", "d", "<user>", "<bot>"]
TEMPLATE = (
    "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<bot>' }} {{ m.content }} </s> "
    "{% endfor %}{% if add_generation_prompt %}<bot> {% endif %}"
)


def load(path, *, vocab_size=256, seed=0, tokenizer=BYTES, say=print, **options):
    names = ("pretrained", "chat", "bos_id", "pad_id", "end_ids")
    model = {"chat": lambda: Chat(None)} | {
        name: options.pop(name) for name in names if name in options
    }
    how = {name: options.pop(name) for name in ("version", "fit") if name in options}
    options = {"seq_len": 8, "batch_size": 2, "holdout": 0} | options
    paths = list(map(str, path)) if isinstance(path, list) else path and str(path)
    config = DataConfig(path=paths, **options)
    vocabulary = Vocabulary(vocab_size, lambda: tokenizer, **model)
    return load_dataset(config, vocabulary, seed=seed, say=say, **how)


def write(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def in_order(dataset, name="labels"):
    batch = dataset.train.batch(np.arange(dataset.train.rows))
    return np.asarray(batch[name])[np.asarray(batch["mask"])].tolist()


def labels_of(docs):
    return [byte for doc in docs for byte in (*doc.encode(), 255)]


def word_tokenizer(folder):
    """Write a tokenizer of `WORDS` with a chat template, and give the options that load with it."""
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.add_special_tokens([word for word in WORDS if "<" in word])
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    write(folder, "tokenizer.json", inner.to_str())
    marks = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    write(folder, "tokenizer_config.json", json.dumps(marks | {"chat_template": TEMPLATE}))
    files = read_tokenizer_files(folder)
    return {"tokenizer": load_tokenizer(files), "chat": lambda: Chat(files), "batch_size": 1}


def spelled(ids):
    return " ".join("-" if token < 0 else WORDS[token] for token in ids)


def conversation(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, turns, strict=False)]}


def scored(batches):
    found = [np.asarray(batch["labels"])[np.asarray(batch["mask"])] for batch in batches]
    return [label for labels in found for label in labels.tolist() if label >= 0]
