import pytest


def model(layers, forward, arguments="x", init="", name="Net"):
    return f"""
        class {name}(nn.Module):
            def __init__(self{init}):
                super().__init__()
                self.layers = nn.ModuleList([{layers}])

            def forward(self, {arguments}):
                a, *_, b = *self.layers, self.layers[-1]
                return {forward}
    """


@pytest.mark.parametrize(
    ("source", "sample"),
    [
        (model("nn.Linear(7, 2)", "a(x)"), "x7"),
        (model("nn.Conv2d(1, 2, 5), nn.Linear(2 * 24 * 24, 3)", "b(a(x).flatten(1))"), "x1x28x28"),
        (model("nn.Conv2d(3, 2, 3), nn.Linear(2 * 148 * 148, 3)", "b(a(x).flatten(1))"), "x3x150x150"),
        (model("nn.Conv2d(3, 1, 1), nn.Linear(1024, 3)", "b(a(x).view(-1, 1024))"), "x3x32x32"),
        (model("nn.Conv1d(2, 1, 1), nn.Linear(300, 3)", "b(a(x))"), "x2x300"),
        (model("nn.ConvTranspose2d(10, 3, 4)", "a(x)"), "x10x1x1"),
        (model("nn.Embedding(11, 4), nn.Linear(4, 2)", "b(a(x))"), "x128:int64"),
        (model("nn.GRU(5, 4, batch_first=True)", "a(x, h)", "x, h"), "x128x5, None"),
        (model("nn.Linear(3, 2), nn.Linear(5, 2)", "a(x) + b(z)", "x, z"), "x3, 16x5"),
        (model("nn.Linear(8, 2)", "a(torch.cat([x, u], 1))", "x, u"), "x6, 16x2"),
        (model("nn.LazyLinear(2), nn.Conv2d(3, 1, 32, 32)", "a(b(x).flatten(1))"), "x3x224x224"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_the_input_is_inferred(write, subject, source, sample):
    found = subject(write(source))
    assert str(found.batches[0]).lstrip("0123456789") == sample
    assert "inferred" in found.assumptions[-1]
    assert "inputs are random" in found.warnings[-1]


def test_a_sequence_first_layer_gets_its_steps_first(write, subject):
    assert subject(write(model("nn.LSTM(5, 4)", "a(x)"))).batches[0].args[0].shape[0] == 128


def test_the_outermost_class_is_built_from_its_config_at_its_own_length(write, subject):
    config = """
        from dataclasses import dataclass
        @dataclass
        class GPTConfig:
            block_size: int = 48
            width: int = 6
    """
    block = model("nn.Linear(config.width, 2)", "a(x)", init=", config", name="Block")
    layers = "nn.Embedding(9, config.width), Block(config)]); self.config = config; (["
    loss = model("nn.Linear(1, 1)", "a(x)", name="PerceptualLoss")
    found = subject(write(config, block, model(layers, "b(a(x))", init=", config", name="GPT"), loss))
    assert (found.name, found.batches[0].args[0].shape[1]) == ("GPT", 48)
    assert "GPT(config=GPTConfig())" in " ".join(found.assumptions)


def test_arguments_come_from_the_project_and_only_data_sizes_are_guessed(write, subject, refusal):
    write(model("nn.Linear(width, num_classes)", "a(x)", init=", width, num_classes"))
    assert "'model.py:Net(width=..., num_classes=10)'" in refusal("model.py")
    script = """
        from model import Net
        parser.add_argument("--hidden-size", default=12)
        net = Net(2 * args.hidden_size, len(dataset.classes))
    """
    write(script, name="train.py")
    found = subject("model.py")
    assert found.model.layers[0].weight.shape == (10, 24)
    assert "values from train.py and a guess for num_classes" in found.assumptions[0]


def test_several_models_each_get_a_command(write, refusal):
    message = refusal(write(*(model("nn.Linear(2, 2)", "a(x)", name=name) for name in ("Generator", "Critic"))))
    assert "fplint profile 'model.py:Generator()'" in message
    assert "fplint profile 'model.py:Critic()'" in message


def test_last_lines_that_call_no_model_do_not_make_a_script(write, subject):
    ending = "if __name__ == '__main__':\n    import absent_summary_tool\n"
    assert subject(write(model("nn.Linear(7, 2)", "a(x)"), ending)).batches[0].args[0].shape[-1] == 7


def test_a_factory_is_used_where_there_is_no_class_or_it_fills_in_more(write, subject):
    assert subject(write("def build_model(num_classes): return nn.Linear(3, num_classes)")).model.out_features == 10
    factory = "def small(width=5):\n    net = Net(nn.Linear(width, 2))\n    return net\n"
    assert subject(write(model("inner", "a(x)", init=", inner"), factory)).batches[0].args[0].shape[-1] == 5


def test_a_model_without_forward_gets_commands_for_its_methods(write, subject, refusal):
    write(model("nn.Linear(7, 2)", "a(x)").replace("forward", "encode"))
    assert "fplint profile 'model.py:Net().encode' --input SHAPE" in refusal("model.py")
    assert subject("model.py:Net().encode").batches[0].args[0].shape[-1] == 7


def test_a_model_that_takes_no_guess_shows_why(write, refusal):
    message = refusal(write(model("nn.Linear(7, 2)", "a(x.nodes)")))
    assert "fplint profile model.py:Net --input SHAPE" in message
    assert "no attribute 'nodes'" in message
