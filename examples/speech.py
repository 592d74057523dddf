"""Quantise Whisper as far as its word error rate allows. The folder `clips` holds 16 kHz WAV files, each with a
text file of the same name.

    fplint profile hf:openai/whisper-tiny --audio clips/0.wav --evaluate examples/speech.py:word_accuracy \\
        --max-drop 0.05 --formats bf16,int8-weights,int4-weights --optimize memory
"""

import re
from pathlib import Path

import soundfile
import torch
from transformers import AutoProcessor

processor = AutoProcessor.from_pretrained("openai/whisper-tiny")


def words(text):
    return re.findall(r"[a-z']+", text.lower())


def edits(heard, said):
    """Count the words that were inserted, dropped or replaced."""
    row = list(range(len(said) + 1))
    for word in heard:
        above, row = row, [row[0] + 1]
        for place, other in enumerate(said):
            row.append(min(above[place + 1] + 1, row[-1] + 1, above[place] + (word != other)))
    return row[-1]


@torch.no_grad()
def word_accuracy(model, folder="clips"):
    """Return 1 less the word error rate, since a higher score must be better."""
    clips, wrong, total = sorted(Path(folder).glob("*.wav")), 0, 0
    for start in range(0, len(clips), 8):
        batch = clips[start : start + 8]
        inputs = processor([soundfile.read(clip)[0] for clip in batch], sampling_rate=16_000, return_tensors="pt")
        tokens = model.generate(inputs.input_features.to(model.device, model.dtype), language="en", max_new_tokens=100)
        for clip, heard in zip(batch, processor.batch_decode(tokens, skip_special_tokens=True), strict=True):
            said = words(clip.with_suffix(".txt").read_text(encoding="utf-8"))
            wrong, total = wrong + edits(words(heard), said), total + len(said)
    return 1 - wrong / total
