"""Quantise MiniLM as far as it still retrieves the same passages.

    fplint profile examples/retrieval.py --evaluate examples/retrieval.py:same_results --max-drop 0.1 \\
        --formats bf16,int8-weights,int4-weights --optimize memory
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(NAME)

# Paragraphs of Python's own manual stand in for your passages and queries. The rest are left for a later check.
paragraphs = [" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")]
TEXTS = [each for each in dict.fromkeys(paragraphs) if 100 < len(each) < 400]
PASSAGES = TEXTS[::4]


def get_model():
    return AutoModel.from_pretrained(NAME, add_pooling_layer=False)


def get_inputs():
    for start in range(0, 24, 8):
        yield tokenizer(PASSAGES[start : start + 8], padding=True, return_tensors="pt")


@torch.no_grad()
def nearest(model, texts, count=10):
    """Return for each text the others that are most like it."""
    parts = []
    for start in range(0, len(texts), 64):
        batch = tokenizer(texts[start : start + 64], padding=True, return_tensors="pt").to(model.device)
        states = model(**batch).last_hidden_state.float()
        parts.append((states * batch.attention_mask[..., None]).sum(1).cpu())
    vectors = torch.nn.functional.normalize(torch.cat(parts))
    return (vectors @ vectors.T).fill_diagonal_(-1).topk(count).indices


def overlap(found, expected):
    return (found[:, :, None] == expected[:, None, :]).any(-1).float().mean().item()


EXPECTED = nearest(get_model(), PASSAGES)


def same_results(model):
    """Return the share of FP32's top ten that the model finds too."""
    return overlap(nearest(model, PASSAGES), EXPECTED)
