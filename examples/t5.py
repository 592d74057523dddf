"""Pretrained Flan-T5, which overflows fp16: `fplint profile examples/t5.py --formats tf32,fp16`.

Needs the `hub` extra, and downloads 310 MB.
"""

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

NAME = "google/flan-t5-small"
PAIRS = (
    (
        "Summarize: The council voted on Tuesday to close the old bridge to cars for two years, while engineers "
        "replace its deck. Buses and bicycles will keep one lane, and shop owners fear that trade will suffer.",
        "The old bridge will be closed to cars for two years of repairs.",
    ),
    (
        "Translate to German: My sister keeps bees on the roof of her building, and sells the honey on Saturdays.",
        "Meine Schwester hält Bienen auf dem Dach ihres Hauses und verkauft samstags den Honig.",
    ),
)


def get_model():
    return AutoModelForSeq2SeqLM.from_pretrained(NAME, use_cache=False)


def get_inputs():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    for prompt, answer in PAIRS:
        # T5's decoder starts from the padding token.
        answer_so_far = tokenizer(tokenizer.pad_token + answer, return_tensors="pt", add_special_tokens=False)
        yield {**tokenizer(prompt, return_tensors="pt"), "decoder_input_ids": answer_so_far.input_ids}
