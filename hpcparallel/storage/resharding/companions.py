"""Finds the files that a model needs beside its weights and its config: the tokenizer's, and the like."""

import glob
import os
from collections.abc import Sequence

# The files of one kind only make sense together.
KINDS = (
    ("generation_config.json",),
    (
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
        *("tokenizer.model", "tokenizer.model.v[0-9]*", "spiece.model", "sentencepiece.bpe.model"),
        *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.tiktoken"),
        *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    ),
    ("preprocessor_config.json", "processor_config.json"),
    ("configuration_*.py", "modeling_*.py", "tokenization_*.py"),  # A config's auto_map names these.
)


def companions_in(folders: Sequence[str], kind: Sequence[str]) -> dict[str, str]:
    """Return the paths of one kind of files by their names, from the first folder that has any."""
    for folder in folders:
        names = (name for pattern in kind for name in glob.glob(pattern, root_dir=folder or None))
        paths = {name: os.path.join(folder, name) for name in sorted(names)}
        if found := {name: path for name, path in paths.items() if os.path.isfile(path)}:
            return found
    return {}
