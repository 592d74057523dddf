"""Each recipe's error under emulation over its error on this machine's GPU, for five small architectures.

python benchmarks/emulation_on_gpu.py

The weights are random, so nothing is downloaded.
"""

import copy

import torch
import transformers as hf

import fplint

RECIPES = ("highest", "high", "autocast-bf16", "autocast-fp16", "bf16", "fp16")


def architectures():
    ids, words = torch.randint(1, 1000, (4, 64)), {"vocab_size": 1024}
    llama = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    yield hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=4, n_embd=256, n_head=4, **words)), {"input_ids": ids}
    yield hf.LlamaForCausalLM(hf.LlamaConfig(**llama, num_key_value_heads=2, **words)), {"input_ids": ids}
    t5 = hf.T5ForConditionalGeneration(hf.T5Config(num_layers=2, d_model=256, d_ff=512, **words))
    yield t5, {"input_ids": ids, "decoder_input_ids": ids}
    distilbert = hf.DistilBertModel(hf.DistilBertConfig(n_layers=3, dim=256, n_heads=4, hidden_dim=512, **words))
    yield distilbert, {"input_ids": ids}
    yield hf.ResNetModel(hf.ResNetConfig(depths=[1, 1, 1, 1])), {"pixel_values": torch.randn(2, 3, 128, 128)}


def output(model, inputs, recipe, device):
    applied = fplint.apply(copy.deepcopy(model).to(device), {"recipe": recipe})
    return applied(**{name: x.to(device) for name, x in inputs.items()})[0].cpu()


@torch.no_grad()
def main():
    torch.manual_seed(0)
    gpu = torch.cuda.get_device_name()
    print(f"{gpu:28}" + "".join(f"{recipe:>15}" for recipe in RECIPES))
    for model, inputs in architectures():
        wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
        exact = copy.deepcopy(model.eval()).double()(**wide)[0]
        ratios = []
        for recipe in RECIPES:
            with fplint.emulate(recipe, gpu):
                emulated = output(model, inputs, recipe, "cpu")
            ratios.append((emulated - exact).norm() / (output(model, inputs, recipe, "cuda") - exact).norm())
        print(f"{type(model).__name__:28}" + "".join(f"{ratio:15.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
