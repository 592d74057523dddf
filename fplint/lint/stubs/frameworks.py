"""Lightning, Fabric, Accelerate and Transformers' Trainer: what their precision settings do to a model."""

from fplint.lint.stubs import layers, modules, optimizers, scopes, tensors
from fplint.lint.stubs.modules import AUTOCAST
from fplint.lint.stubs.optimizers import SCALER
from fplint.lint.stubs.registry import function, method
from fplint.lint.symbolic.conditions import truth
from fplint.lint.symbolic.context import Loop
from fplint.lint.symbolic.dtypes import BFLOAT16, FLOAT16, FLOAT64, Precision
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Call, Const, Map, Obj, Seq, Value, is_none

_TRUE = {"16-true": FLOAT16, "bf16-true": BFLOAT16, "64-true": FLOAT64, "64": FLOAT64}
_MIXED = {"16-mixed": FLOAT16, "16": FLOAT16, "fp16": FLOAT16, "bf16-mixed": BFLOAT16, "bf16": BFLOAT16}
_KEEP_MASTERS = ("deepspeed", "fsdp")


def _driver(m: Machine, role: str, call: Call) -> Obj:
    driver = m.unknown(role)
    driver.kind, driver.node, driver.kwargs = call.op, call.node, call.kwargs
    chosen = [call.kwargs[key] for key in ("strategy", "plugins") if key in call.kwargs]
    if (
        call.is_open
        or any(each.text is None and not _is_ddp(each) for each in chosen)
        or any(word in (each.text or "") for each in chosen for word in _KEEP_MASTERS)
        or any(key.startswith(_KEEP_MASTERS) and not is_none(value) for key, value in call.kwargs.items())
    ):
        m.event("masters", call.node)
    return driver


def _is_ddp(strategy: Value) -> bool:
    return strategy.op == "call" and getattr(strategy.args[0], "name", "").endswith("DDPStrategy")


def _setting(m: Machine, driver: Obj, table: dict[str, str]) -> Precision | None:
    given = driver.kwargs.get("precision") or driver.kwargs.get("mixed_precision")
    name = str(given.value) if isinstance(given, Const) else ""
    for flag in ("fp16", "bf16"):
        name = flag if truth(m, driver.kwargs.get(flag), absent=False) else name
    return Precision(table[name], driver.node, "precision set to") if name in table else None


def _region(m: Machine, driver: Obj) -> Value | None:
    mixed = _setting(m, driver, _MIXED)
    return mixed and scopes.region(m, mixed, driver.node, enabled=Const(True))


def _prepare(m: Machine, driver: Obj, thing: Value) -> None:
    mixed = _setting(m, driver, _MIXED)
    if isinstance(thing, Obj) and thing.role == "optimizer":
        if mixed and mixed.dtype == FLOAT16:
            m.store(thing.slots, SCALER, driver)
    elif module := modules.as_module(thing):
        if true := _setting(m, driver, _TRUE):
            module.role = "module"
            modules.cast(m, module, true, driver.node)
        elif region := _region(m, driver):
            m.store(module.slots, AUTOCAST, region)
        elif any(not isinstance(driver.kwargs.get(key, Const(0)), Const) for key in ("precision", "mixed_precision")):
            m.store(module.slots, AUTOCAST, scopes.region(m, None, driver.node, enabled=m.unknown()))


def _note_gpu(m: Machine, driver: Obj, usual: bool) -> None:
    """A framework takes a GPU if there is one. Its own choice of half precision leaves TF32 no part to play."""
    accelerator = driver.kwargs.get("accelerator")
    wanted = usual if accelerator is None else accelerator.text in ("gpu", "cuda", "auto")
    wanted = (wanted or "gpus" in driver.kwargs) and truth(m, driver.kwargs.get("cpu"), absent=False) is False
    if wanted:
        m.event("gpu", driver.node)
    settings = [driver.kwargs[key] for key in ("precision", "mixed_precision", "plugins") if key in driver.kwargs]
    flags = [truth(m, driver.kwargs.get(flag), absent=False) for flag in ("fp16", "bf16")]
    if any(not isinstance(each, Const) or "16" in str(each.value) for each in settings) or flags != [False, False]:
        m.event("reduced", driver.node)


@function("lightning", "Trainer")
def _lightning_trainer(m: Machine, call: Call) -> Value:
    return _driver(m, "lightning", call)


@method("lightning", "fit")
def _fit(m: Machine, trainer: Obj, call: Call) -> Value:
    _note_gpu(m, trainer, usual=False)
    module = modules.as_module(call.argument(0, "model") or trainer)
    if module is None or module.cls is None:
        m.event("managed.backward", call.node, trainer)
        return m.unknown()

    def hook(name: str) -> Value:
        found = module.cls.find(name) if module.cls else None
        return m.resolve(m.call(found, Call(name, (module,), {}, call.node, is_open=True))) if found else m.unknown()

    hook("setup")
    hook("configure_model")
    _prepare(m, trainer, module)
    built = _optimizers_in(m, hook("configure_optimizers"))
    region = _region(m, trainer)
    context = scopes.enter(m, region, None) if region else m.context
    if call.node:
        context = context._replace(loops=(*context.loops, Loop(call.node, m.tick(), repeats=True)))
    context = context._replace(autocast=context.autocast._replace(outermost=None))
    m.within(context, lambda: hook("training_step"))
    m.event("managed.backward", call.node, trainer)
    for optimizer in built:
        _prepare(m, trainer, optimizer)
        optimizers.step(m, optimizer, optimizer.node)
    return m.unknown()


def _optimizers_in(m: Machine, value: Value, depth: int = 3) -> list[Value]:
    inside = value.items if isinstance(value, Seq) else list(value.slots.values()) if isinstance(value, Map) else []
    nested = [each for item in inside if depth for each in _optimizers_in(m, m.resolve(item), depth - 1)]
    return [value] if value.op == "optimizer" else nested


@method("module", "save_hyperparameters")
def _save_hyperparameters(m: Machine, module: Obj, call: Call) -> Value:
    saved = module.slots["hparams"] = m.unknown()
    for name, value in m.frame.scope.slots.items():
        if isinstance(name, str) and value is not module:
            m.set_attribute(saved, name, value, call.node)
    return m.unknown()


@method("module", "manual_backward")
def _manual_backward(m: Machine, module: Obj, call: Call) -> Value:
    return m.event("managed.backward", call.node, module)


@function("lightning accelerate", "Fabric Accelerator")
def _accelerator(m: Machine, call: Call) -> Value:
    driver = _driver(m, "accelerator", call)
    _note_gpu(m, driver, usual=call.op == "Accelerator")
    if "mixed_precision" in call.kwargs:
        m.set_attribute(driver, "mixed_precision", call.kwargs["mixed_precision"], call.node)
    driver.slots["device"] = tensors.some_device(m)
    return driver


@method("accelerator", "prepare prepare_model prepare_optimizer setup setup_module setup_optimizers")
def _prepare_all(m: Machine, driver: Obj, call: Call) -> Value:
    for thing in call.args:
        _prepare(m, driver, thing)
    return m.unknown() if call.is_open else call.args[0] if len(call.args) == 1 else Seq(call.args)


@method("accelerator", "unwrap_model")
def _unwrap(m: Machine, driver: Obj, call: Call) -> Value | None:
    return call.argument(0, "model")


@method("accelerator", "autocast")
def _autocast(m: Machine, driver: Obj, call: Call) -> Value | None:
    return _region(m, driver)


@method("accelerator", "accumulate no_sync no_backward_sync")
def _accumulate(m: Machine, driver: Obj, call: Call) -> Value:
    return scopes.manager(m, "harmless", call.node)


@method("accelerator", "backward")
def _backward(m: Machine, driver: Obj, call: Call) -> Value:
    event = m.event("managed.backward", call.node, driver)
    event.precision = _setting(m, driver, _MIXED)
    return event


@method("accelerator", "clip_grad_norm_ clip_grad_value_ clip_gradients unscale_gradients")
def _unscale(m: Machine, driver: Obj, call: Call) -> Value:
    m.event("managed.unscale", call.node, driver)
    return m.unknown()


@function("transformers trl", "TrainingArguments Seq2SeqTrainingArguments SFTConfig")
def _training_arguments(m: Machine, call: Call) -> Value:
    return _driver(m, "arguments", call)


@function("transformers trl", "Trainer Seq2SeqTrainer SFTTrainer")
def _hub_trainer(m: Machine, call: Call) -> Value:
    trainer = m.unknown("trainer")
    trainer.kind, trainer.node, trainer.args, trainer.kwargs = call.op, call.node, call.args, call.kwargs
    return trainer


@method("trainer", "train")
def _train(m: Machine, trainer: Obj, call: Call) -> Value:
    settings, model = trainer.argument(1, "args"), modules.as_module(trainer.argument(0, "model") or trainer)
    m.event("managed.backward", call.node, trainer)
    if not isinstance(settings, Obj) or settings.role != "arguments":
        return m.unknown()
    if not any(truth(m, settings.kwargs.get(key), absent=False) is not False for key in ("use_cpu", "no_cuda")):
        _note_gpu(m, settings, usual=True)
    name = settings.kwargs.get("optim", Const("adamw_torch")).text or ""
    is_plain = name.startswith("adamw_torch") and "bit" not in name and is_none(trainer.kwargs.get("peft_config"))
    if model is not None and model is not trainer and is_plain and "optimizers" not in trainer.kwargs:
        params = Seq([modules.parameter_of(m, model, None)], exact=False)
        optimizer = optimizers.build(m, Call("AdamW", (params,), {}, trainer.node))
        _prepare(m, settings, optimizer)
        optimizers.step(m, optimizer, call.node)
    return m.unknown()


@function("torch timm", "AveragedModel ModelEma ModelEmaV2 ModelEmaV3")
def _averaged(m: Machine, call: Call) -> Value | None:
    """A copy of the model, in its dtype, that keeps a moving average of it."""
    twin = layers.deep_copy(m, Call("deepcopy", [call.argument(0, "model") or m.unknown()], {}, call.node))
    averaging = call.kwargs.get("multi_avg_fn") or call.kwargs.get("avg_fn")
    decay = call.argument(1, "decay") or Const(0.9999)
    if call.op == "AveragedModel":
        decay = averaging.kwargs["decay"] if averaging is not None and "decay" in averaging.kwargs else m.unknown()
    if isinstance(twin, Obj) and decay.number is not None and (weight := modules.parameter_of(m, twin, None)).half:
        blend = tensors.apply(m, Call("lerp", (weight, m.unknown(), Const(1 - decay.number)), {}, call.node))
        m.event(
            "update", call.node, weight, blend, outlives_call=Const(True), repeats=Const(True)
        ).precision = weight.half
    return twin


@function("torch", "get_ema_multi_avg_fn get_ema_avg_fn")
def _averaging(m: Machine, call: Call) -> Value:
    averaging = m.unknown()
    averaging.kwargs = {"decay": call.argument(0, "decay") or Const(0.999)}
    return averaging
