import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from fplint import emulate
from fplint.targets.sandbox.supervisor import run_sandboxed
from fplint.targets.script import shortcuts
from fplint.targets.sizing.dry_run import Cost

SETUP = """
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    def batch(step):
        return torch.full((6, 4), float(step), device="cuda"), (torch.arange(6).cuda() + step) % 3
    def train(steps=10**9):
        for step in range(steps):
            x, y = batch(step)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
"""
GAN = """
    class Critic(nn.Sequential): pass
    netG, netD = nn.Linear(2, 4), Critic(nn.Linear(4, 1), nn.BatchNorm1d(1), nn.Sigmoid())
    optG, optD = torch.optim.Adam(netG.parameters(), 1e-4), torch.optim.SGD(netD.parameters(), 0.1)
    label = torch.empty(6, 1)
    while True:
        optD.zero_grad()
        F.binary_cross_entropy(netD(torch.rand(6, 4)), label.fill_(1)).backward()
        fake = netG(torch.randn(6, 2))
        F.binary_cross_entropy(netD(fake.detach()), label.fill_(0)).backward()
        optD.step()
        optG.zero_grad()
        netD(fake).log().mean().neg().backward()
        optG.step()
"""


def loss_of(subject, index=0, model=None):
    batch = subject.batches[index]
    return subject.training.loss(subject.call(model or subject.model, batch), batch)


def test_the_first_batches_and_the_untrained_model_are_taken(write, subject):
    found = subject(write(SETUP, "torch.nn.init.ones_(model[0].weight)\ntrain()"))
    assert [batch.args[0][0, 0] for batch in found.batches] == [0, 1, 2]
    assert found.model[0].weight.eq(1).all()
    assert (found.current_recipe, found.training) == ("highest", None)


def test_arguments_reach_the_script(write, subject, refusal):
    source = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--width", type=int, required=True)
        if __name__ == "__main__":
            nn.Linear(2, parser.parse_args().width)(torch.ones(1, 2))
    """
    assert subject(write(source), script_args=("--width", "5")).model.out_features == 5
    assert "arguments go after --" in refusal("model.py")
    assert "makes its own batches" in refusal("model.py", input_specs=("1x2",))


@pytest.mark.parametrize(
    "ending",
    [
        "try: train()\nfinally: save()",
        "try: train()\nexcept BaseException: save()",
        "while True:\n    try: train()\n    except: save()",
        "with torch.no_grad():\n    for step in range(9): model(batch(step)[0])\nsave()\ntrain()",
        "while True:\n    model(batch(0)[0]).sum().backward()\n    save()",
        "train(1)\nsave()",
        "torch.jit.save(torch.jit.script(model), 'model.pt')\ntorch.onnx.export(model, (), 'model.onnx')\ntrain()",
    ],
)
def test_a_script_is_stopped_however_it_saves(write, subject, ending):
    write(SETUP, "def save(): torch.save(model.state_dict(), 'last.pt')\n", ending)
    assert not subject("model.py").assumptions


def test_an_exit_hook_never_runs(write, capfd):
    write(SETUP, "import atexit, os\natexit.register(os.write, 2, b'the hook ran')\ntrain()")
    run_sandboxed(partial(exec, CHECK, {}))
    printed = capfd.readouterr().err
    assert "found Sequential" in printed
    assert "the hook ran" not in printed


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_thread_that_would_save_later_is_ended(write, subject):
    saver = """
        import threading
        model.due = threading.Event()
        model.saver = threading.Thread(target=lambda: model.due.wait() and torch.save(model.state_dict(), "late.pt"))
        model.saver.start()
        train()
    """
    model = subject(write(SETUP, saver)).model
    model.due.set()
    model.saver.join()
    assert not Path("late.pt").exists()


def test_a_script_without_a_model_is_stopped_too(write, refusal):
    assert "did not call a torch.nn.Module" in refusal(
        write("while True: torch.ones(1, requires_grad=True).backward()")
    )


def test_a_failure_in_the_model_is_the_users(write, refusal):
    assert "cannot be multiplied" in refusal(write(SETUP, "train(1)\nmodel(torch.ones(2, 9))"))


def test_todays_precision_and_the_loss_without_its_factors(write, subject):
    loop = """
        torch.backends.cuda.matmul.allow_tf32 = True
        scaler, wrapped = torch.amp.GradScaler("cuda"), torch.compile(nn.DataParallel(model))
        for step in range(100):
            x, y = batch(step)
            with torch.autocast("cuda"):
                loss = F.cross_entropy(wrapped(x), y) / 4
            scaler.scale(loss).backward()
            if step % 4 == 3:
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    """
    found = subject(write(SETUP, loop), train=True)
    assert found.current_recipe == "autocast-fp16"
    assert found.current_detail == 'autocast to fp16, a GradScaler, matmul precision "high"'
    assert found.training.accumulation == 4
    assert loss_of(found, 1) == functional.cross_entropy(found.model(torch.ones(6, 4)), torch.tensor([1, 2, 0] * 2))


def test_a_loss_outside_the_scripts_autocast_stays_outside(write, subject):
    loop = """
        for step in range(9):
            with torch.autocast("cuda"):
                out = model(batch(step)[0])
            (out.float() @ torch.full((3, 1), 1.001)).sum().backward()
    """
    found = subject(write(SETUP, loop), train=True)
    with emulate("autocast-bf16"):
        assert found.training.loss(torch.ones(6, 3), found.batches[0]).item() == pytest.approx(18.018)


def test_the_loss_replays_with_its_own_casts_on_fewer_samples(write, subject):
    loop = """
        for step in range(100):
            x, _ = batch(step + 1)
            optimizer.zero_grad()
            out = model(x).float().view(6, -1)
            loss = (out - x[:, :3]).square().sum()
            loss += out[:, 0].exp().sum()
            (loss / 2).backward()
    """
    found = subject(write(SETUP, loop), train=True)
    out = torch.tensor([[0.0, 1.0, 3.0]] * 2, dtype=torch.float64, requires_grad=True)
    loss = found.training.loss(out, found.batches[0].map(lambda tensor: tensor[:2]))
    assert (loss.dtype, loss.item()) == (torch.float32, 6)
    assert torch.autograd.grad(loss, out)[0][0].tolist() == [-0.5, 0, 2]


def test_each_model_of_a_gan_has_its_own_loss_and_optimizer(write, subjects, refusal):
    critic, generator = subjects(write(GAN), train=True)
    assert (critic.name, generator.name) == ("netD (Critic)", "netG (Linear)")
    assert [batch.targets[0][0].item() for batch in critic.batches] == [1, 0, 1]
    assert type(critic.training.optimizer(critic.model)) is torch.optim.SGD
    expected = -copy.deepcopy(critic.model)(generator.model(*generator.batches[0].args)).log().mean()
    running_mean = critic.model[1].running_mean.clone()
    assert loss_of(generator) == expected
    assert torch.equal(critic.model[1].running_mean, running_mean)
    assert [found.name for found in subjects("model.py", model="netG")] == ["netG (Linear)"]
    assert "one of: netD (Critic), netG (Linear)" in refusal("model.py", model="netE")


@pytest.mark.parametrize(
    ("schedule", "peak"),
    [
        ("", None),
        ("schedule = lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 500, 2 - step / 500))", 0.01),
        ("schedule = lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=1000)", 0.5),
        ("schedule = lr_scheduler.ReduceLROnPlateau(optimizer)", None),
        ("optimizer.param_groups[0]['lr'] = 1e-9", 0.01),
    ],
)
def test_the_optimizer_is_rebuilt_at_its_peak_rate(write, subject, schedule, peak):
    groups = """
        from torch.optim import lr_scheduler
        groups = [{"params": model[0].parameters()}, {"params": [model[2].weight], "weight_decay": 0.3}]
        optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0, fused=True)
    """
    found = subject(write(SETUP, groups, schedule, "\ntrain()"), train=True)
    twin = copy.deepcopy(found.model)
    first, second = found.training.optimizer(twin).param_groups
    assert found.training.peak_lr == pytest.approx(peak)
    assert first["lr"] == pytest.approx(peak or 0.01)
    assert (second["params"][0] is twin[2].weight, second["weight_decay"]) == (True, 0.3)


def test_no_loss_and_no_optimizer_are_none(write, subject):
    training = subject(write("net = nn.Linear(2, 2)\nnet(torch.ones(1, 2))"), train=True).training
    assert (training.loss, training.optimizer) == (None, None)


@pytest.mark.parametrize(("call", "name"), [("forward(x).sum()", "Pair"), ("loss(x)", "Pair.loss"), ("fit(x)", "Pair")])
def test_a_model_that_is_called_through_a_method(write, subject, call, name):
    source = f"""
        class Pair(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)
            def forward(self, x): return self.b(self.a(x))
            def loss(self, x): return self.b(self.a(x)).sum()
            def fit(self, x):
                while True: self(x).sum().backward()
        pair, x = Pair(), torch.ones(3, 2)
        while True: pair.{call}.backward()
    """
    found = subject(write(source), train=True)
    assert (found.name, len(found.batches)) == (name, 3)
    assert loss_of(found) == found.model(torch.ones(3, 2)).sum()


def test_a_batch_too_large_for_a_cpu_is_not_computed(write, subject, monkeypatch):
    monkeypatch.setattr(shortcuts, "_AFFORDABLE", Cost(1, 1))
    counting = """
        computed = []
        model[1].register_forward_hook(lambda _, args, out: computed.append(len(out)))
        model.computed = computed
        with torch.no_grad():
            for step in range(200): model(batch(step)[0])
        train()
    """
    found = subject(write(SETUP, counting), train=True)
    assert len(found.model.computed) < 10
    assert loss_of(found, 2) == functional.cross_entropy(
        found.model(torch.full((6, 4), 2.0)), torch.tensor([2, 0, 1] * 2)
    )


def test_a_distributed_script_runs_as_one_process(write, subject):
    launch = """
        import os, torch.distributed as dist
        dist.init_process_group("nccl")
        model = nn.parallel.DistributedDataParallel(model, device_ids=[int(os.environ["LOCAL_RANK"])])
        train()
    """
    assert type(subject(write(SETUP, launch), train=True).model) is torch.nn.Sequential
    assert not torch.distributed.is_initialized()


LIGHTNING = """
    import lightning
    class Coder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Linear(4, 2), nn.Linear(2, 4)
        def training_step(self, x, index):
            loss = F.mse_loss(self.decoder(self.encoder(x)), x)
            self.log("loss", loss)
            return loss
        def configure_optimizers(self): return torch.optim.Adam(self.parameters(), lr=3e-4)
    saving = lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=1)
    runner = lightning.Trainer(accelerator="gpu", devices=4, precision="bf16-mixed", callbacks=[saving])
    runner.fit(Coder(), torch.utils.data.DataLoader(torch.rand(64, 4), 8, num_workers=2, pin_memory=True))
"""
TRAINER = """
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2))
    data = [{"input_ids": torch.arange(9), "labels": torch.arange(9)}] * 99
    options = TrainingArguments("out", bf16=True, tf32=True, learning_rate=3e-4, warmup_steps=9, save_steps=1)
    Trainer(model, options, train_dataset=data).train()
"""
CHECK = """
from fplint.targets.loading import load
from fplint.targets.request import Request
with load(Request("model.py", train=True)) as (found,):
    batch = found.batches[0]
    found.training.loss(found.call(found.model, batch), batch).backward()
    print("\\nfound", found.name, found.current_recipe, found.training.optimizer(found.model).param_groups[0]["lr"])
"""


@pytest.mark.parametrize(
    ("source", "name"), [(LIGHTNING, "Coder.training_step"), (TRAINER, "GPT2LMHeadModel")], ids=["lightning", "trainer"]
)
def test_frameworks_that_ask_for_a_gpu(write, source, name, capfd):
    write(source)
    # In a process of its own, since both libraries remember that they have seen a GPU.
    run_sandboxed(partial(exec, CHECK, {}))
    assert f"found {name} autocast-bf16 0.0003" in capfd.readouterr().err
    assert list(Path().iterdir()) == [Path("model.py")]


def test_a_loop_in_another_file_and_a_frozen_teacher(write, subjects):
    engine = """
        class Runner:
            def go(self):
                self.teacher, self.student = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
                while True: F.mse_loss(self.student(torch.ones(4)), self.teacher(torch.ones(4))).backward()
    """
    write(engine, name="engine.py")
    write("import engine\nrunner = engine.Runner()\nrunner.go()")
    assert [found.name for found in subjects("model.py")] == ["student (Linear)", "teacher (Linear)"]
    (student,) = subjects("model.py", train=True)
    assert "does not train them: teacher" in student.assumptions[0]
