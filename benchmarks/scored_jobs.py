"""Whether the plans from the three commands in docs/quality.md keep their scores on data that the profiler never saw.

python benchmarks/scored_jobs.py [retrieval] [speech] [perplexity]

Each plan is applied by running the torchao code of its report, without fplint. The speech is made by the
command `piper`, from `pip install piper-tts`.
"""

import argparse
import contextlib
import json
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import models
import soundfile
import torch
import transformers
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

ROOT = Path(__file__).parents[1]
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
MANUAL = " ".join(" ".join(topics.values()).split())
SENTENCES = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{50,130}\.(?= )", MANUAL)))


def passages(count, sentences, start=0):
    """Return texts to plan on, and as many others."""
    texts = [" ".join(SENTENCES[start + place * sentences :][:sentences]) for place in range(2 * count)]
    return texts[::2], texts[1::2]


def retrieval():
    example = runpy.run_path("examples/retrieval.py")
    texts, nearest = example["TEXTS"][2::4], example["nearest"]
    expected = nearest(example["get_model"](), texts)
    return example["get_model"](), lambda model: example["overlap"](nearest(model, texts), expected)


def speech():
    voice, _ = (hf_hub_download("rhasspy/piper-voices", VOICE + suffix) for suffix in ("", ".json"))
    piper = ["piper", "-m", voice, "--noise-scale", "0", "--noise-w-scale", "0"]
    for folder, texts in zip(("clips", "others"), passages(16, 3, start=100), strict=True):
        Path(folder).mkdir()
        for place, text in enumerate(texts):
            subprocess.run([*piper, "-f", "spoken.wav"], input=text.encode(), check=True)
            sound, rate = soundfile.read("spoken.wav")
            soundfile.write(f"{folder}/{place}.wav", resample_poly(sound, 16_000, rate), 16_000)
            Path(f"{folder}/{place}.txt").write_text(text)
    score = runpy.run_path("examples/speech.py")["word_accuracy"]
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny", dtype=torch.float32)
    return model, lambda model: score(model, "others")


def perplexity():
    given, others = passages(3, 12)
    for name, text in zip("abc", given, strict=True):
        Path(f"{name}.txt").write_text(text)
    texts = [models.tokens("smollm2-base", text) for text in others]

    def score(model):
        total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in texts)
        return -(total / sum(ids.numel() - 1 for ids in texts)).exp().item()

    return models.load("smollm2-base"), score


JOBS = {job.__name__: job for job in (retrieval, speech, perplexity)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    commands = re.findall(r"```sh\nfplint (profile .*?)\n```", (ROOT / "docs/quality.md").read_text(), re.DOTALL)
    torch.set_grad_enabled(False)
    for name in parser.parse_args().jobs:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            Path("examples").symlink_to(ROOT / "examples")
            model, score = JOBS[name]()
            command = next(each for each in commands if name in each)
            subprocess.run(
                f"{sys.executable} -m fplint {command} --output-format json -o out.json", shell=True, check=True
            )
            report = json.loads(Path("out.json").read_text())
            before, scope = score(model), {"torch": torch, "model": model}
            exec(report["torchao"], scope)
            drop, plan, scoring = before - score(scope["model"]), report["plan"], report["scoring"]
        print(f"{name}: FP32 scores {scoring['baseline']:.4g}, and may drop by {scoring['max_drop']:g}")
        for what, each in {"FP32": report["recipes"]["highest"], **report["uniform"], "the plan": plan}.items():
            print(f"  {what:13} {each['weight_bytes'] / 1e6:6.1f} MB, drop {each['drop']:.3g}")
        print(f"  {scoring['calls']} calls. Held out: FP32 scores {before:.4g}, drop {drop:.3g}", end=", ")
        print("holds" if drop <= scoring["max_drop"] else "DOES NOT HOLD", flush=True)


if __name__ == "__main__":
    main()
