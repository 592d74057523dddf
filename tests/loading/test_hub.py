import json
import string
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

from fplint.domain.errors import FplintError
from fplint.targets.loading import load_scorer

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
VOCABULARY += [f"##{letter}" for letter in string.ascii_lowercase]
TOKENS = {"vocab_size": len(VOCABULARY)}


@pytest.fixture
def saved(write):
    def saved(model, processor=None):
        model.save_pretrained("saved")
        tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(VOCABULARY)})
        (processor or tokenizer).save_pretrained("saved")
        return "hf:saved"

    return saved


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=64, **SMALL, **TOKENS))


def losses(subject):
    return [subject.training.loss(subject.call(subject.model, batch), batch) for batch in subject.batches]


def test_a_language_model_gets_several_texts_no_cache_and_its_own_loss(saved, subject):
    found = subject(saved(gpt2()), train=True)
    inputs = found.batches[0].kwargs
    assert len({str(batch.kwargs["input_ids"].tolist()) for batch in found.batches}) == 3
    assert found.call(found.model, found.batches[0]).past_key_values is None
    torch.testing.assert_close(losses(found)[0], found.model(**inputs, labels=inputs["input_ids"]).loss)
    assert found.warnings == ()


def test_an_encoder_decoder_reads_its_labels_shifted(saved, subject):
    config = transformers.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0, **TOKENS)
    found = subject(saved(transformers.T5ForConditionalGeneration(config)), texts=("hello there",), train=True)
    (batch,) = found.batches
    torch.testing.assert_close(losses(found)[0], found.model(batch.kwargs["input_ids"], labels=batch.targets[0]).loss)


def test_a_bf16_folder_keeps_its_head_and_is_widened(saved, subject):
    saved(transformers.BertForMaskedLM(transformers.BertConfig(**SMALL, **TOKENS)).bfloat16())
    found = subject("saved", train=True)
    batch = found.batches[0]
    assert (type(found.model).__name__, found.model.dtype) == ("BertForMaskedLM", torch.float32)
    assert found.today.stored == "bf16"
    assert torch.equal(batch.kwargs["input_ids"] == VOCABULARY.index("[MASK]"), batch.targets[0] >= 0)


def test_images(saved, subject, refusal):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **SMALL))
    target = saved(model, transformers.ViTImageProcessor(size={"height": 32, "width": 32}))
    found = subject(target, train=True)
    assert "synthetic" in found.warnings[0]
    assert len({loss.item() for loss in losses(found)}) == 3
    Image.new("L", (50, 40), 255).save("white.png")
    assert subject(target, images=(Path("white.png"),)).batches[0].kwargs["pixel_values"].eq(1).all()
    assert "as an image" in refusal(target, images=(Path("saved/config.json"),))
    assert "which takes --image" in refusal(target, texts=("a",))


def test_audio_is_mixed_down_and_resampled(saved, subject):
    layers = {"conv_dim": [8], "conv_stride": [400], "conv_kernel": [400], "num_conv_pos_embedding_groups": 1}
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**layers, **SMALL))
    target = saved(model, transformers.Wav2Vec2FeatureExtractor(do_normalize=False))
    assert "synthetic" in subject(target).warnings[0]

    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write("tone.wav", np.stack([tone(44100), 0 * tone(44100)], axis=1), 44100)
    values = subject(target, audio=(Path("tone.wav"),)).batches[0].kwargs["input_values"]
    np.testing.assert_allclose(values[0], tone(16000) / 2, atol=1e-3)


def test_a_long_text_is_refused_and_not_shortened(saved, refusal):
    assert "takes at most 64" in refusal(saved(gpt2()), texts=("a " * 100,))


def test_a_model_whose_embeddings_are_a_plain_table_takes_text(saved, subject):
    model = transformers.MambaForCausalLM(transformers.MambaConfig(hidden_size=8, num_hidden_layers=1, **TOKENS))
    found = subject(saved(model), texts=("hi",))
    assert found.call(found.model, found.batches[0]).logits.shape == (1, 4, len(VOCABULARY))


def test_remote_code_needs_the_flag(write, refusal):
    write("open('ran', 'w')", name="custom/code.py")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    Path("custom/config.json").write_text(json.dumps(config))
    assert "--trust-remote-code" in refusal("hf:custom")
    assert not Path("ran").exists()


def test_a_model_too_large_is_refused_before_its_weights_are_read(write, refusal):
    transformers.GPT2Config(n_embd=2**18, n_head=2, n_layer=1, architectures=["GPT2Model"]).save_pretrained("huge")
    assert "billion weights" in refusal("huge")


def test_float64_inputs_are_rounded(saved, subject):
    np.savez("x.npz", inputs_embeds=np.ones((1, 4, 8)))
    found = subject(saved(gpt2()), inputs_file=Path("x.npz"))
    assert found.call(found.model, found.batches[0]).logits.dtype == torch.float32


def test_a_gated_model_says_where_to_ask_for_access(refusal, monkeypatch):
    def gated(*_, **__):  # in the words of Transformers and the Hub
        raise OSError(
            "You are trying to access a gated repo.\nMake sure to have access to it at https://huggingface.co/a/b.\n"
            "401 Client Error.\n\nYou must have access to it and be authenticated to access it. Please log in."
        )

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", gated)
    message = refusal("hf:a/b")
    assert "https://huggingface.co/a/b" in message
    assert "Please log in" in message


def llama():
    torch.manual_seed(0)
    sizes = SMALL | {"hidden_size": 64, "intermediate_size": 64}
    config = transformers.LlamaConfig(**sizes, **TOKENS, initializer_range=0.2, max_position_embeddings=40)
    return transformers.LlamaForCausalLM(config)


def test_perplexity_is_that_of_the_models_own_loss(saved, subject):
    found = subject(saved(llama()), texts=("hello there", "a somewhat longer text"))
    texts = [batch.kwargs["input_ids"] for batch in found.batches]
    total = sum(found.model(ids, labels=ids).loss * (ids.numel() - 1) for ids in texts)
    expected = (total / sum(ids.numel() - 1 for ids in texts)).exp().item()
    assert load_scorer("perplexity", "hf:saved", found)(found.model) == pytest.approx(-expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["decoder", "encoder-decoder"])
def test_agreement_is_whole_in_fp32_and_falls_with_damage(saved, subject, kind):
    config = transformers.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0, **TOKENS)
    found = subject(
        saved(llama() if kind == "decoder" else transformers.T5ForConditionalGeneration(config)), texts=("hi",)
    )
    evaluate = load_scorer("agreement", "hf:saved", found)
    assert evaluate(found.model) == evaluate(found.model) == 1
    found.model.lm_head.weight = torch.nn.Parameter(-found.model.lm_head.weight)
    assert evaluate(found.model) == 0


def test_a_score_that_does_not_suit_the_model_is_refused(saved, subject):
    found = subject(saved(transformers.BertForMaskedLM(transformers.BertConfig(**SMALL, **TOKENS))))
    for name, message in (("perplexity", "next token"), ("agreement", "generates no tokens"), ("wer", "FILE.py:NAME")):
        with pytest.raises(FplintError, match=message):
            load_scorer(name, "hf:saved", found)
