"""Stubs what runs training: Lightning, Fabric, Accelerate, Transformers' Trainer and torch.distributed."""

from typing import TypeGuard

from fplint.lint.stubs import layers, modules, optimizers, scopes, tensors
from fplint.lint.stubs.modules import AUTOCAST
from fplint.lint.stubs.optimizers import SCALER
from fplint.lint.stubs.registry import function, method
from fplint.lint.symbolic import events
from fplint.lint.symbolic.callables import Call, Partial, UserClass, UserFunction
from fplint.lint.symbolic.conditions import truth
from fplint.lint.symbolic.context import Loop
from fplint.lint.symbolic.dtypes import BFLOAT16, FLOAT16, FLOAT64, DTypeInfo
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import NONE, Const, Number, Obj, Role, Seq, Value, is_none, items_of

# The values of `precision` that cast the weights, and those that switch autocast on.
_TRUE = {"16-true": FLOAT16, "bf16-true": BFLOAT16, "64-true": FLOAT64, "64": FLOAT64}
_TRUE |= {"transformer-engine": BFLOAT16, "transformer-engine-float16": FLOAT16}
_MIXED = {"16-mixed": FLOAT16, "16": FLOAT16, "fp16": FLOAT16, "bf16-mixed": BFLOAT16, "bf16": BFLOAT16}
# Keywords of Accelerate and Transformers. FSDP steps each weight in its own dtype, but they upcast before they shard.
_MASTER_WEIGHT_KEYWORDS = ("deepspeed", "fsdp")
TRAINERS = ("Trainer", "Seq2SeqTrainer", "SFTTrainer")
_OWN_UPDATE_KEYWORDS = ("optimizers", "optimizer_cls_and_kwargs", "peft_config")
_OWN_UPDATE_METHODS = ("create_optimizer", "create_optimizer_and_scheduler", "get_optimizer_cls_and_kwargs")
# The package and the class behind each `optim` of Transformers' Trainer that rounds to nearest.
_TRAINER_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_torch_npu_fused"), "torch.AdamW"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit"), "bitsandbytes.AdamW8bit"),
    **{f"paged_adamw_{bits}": f"bitsandbytes.PagedAdamW{bits}" for bits in ("8bit", "32bit")},
    **{f"lion_{bits}": f"bitsandbytes.Lion{bits}" for bits in ("8bit", "32bit")},
    **{f"paged_lion_{bits}": f"bitsandbytes.PagedLion{bits}" for bits in ("8bit", "32bit")},
    **{f"adamw_torch_{bits}": f"torchao.AdamW{bits}" for bits in ("4bit", "8bit")},
    **{kind.lower(): f"torch.{kind}" for kind in ("SGD", "Adagrad", "RMSprop")},
    "adafactor": "transformers.Adafactor",
}


def _framework(m: Machine, role: Role, call: Call) -> Obj:
    chosen = [call.kwargs[key] for key in ("strategy", "plugins") if key in call.kwargs]
    if (
        call.is_open
        or any(each.text is None and each.role != "strategy" for each in chosen)
        or any("deepspeed" in (each.text or "") for each in chosen)
        or any(key.startswith(_MASTER_WEIGHT_KEYWORDS) and not is_none(value) for key, value in call.kwargs.items())
    ):
        m.emit(events.MasterWeights(), call.site)
    return m.construct(role, call)


@function("lightning", "DDPStrategy FSDPStrategy ModelParallelStrategy")
def _strategy(m: Machine, call: Call) -> Value:
    """Stubs those of Lightning's strategies that keep no master weights."""
    if call.is_open or not is_none(call.kwargs.get("mixed_precision")):
        m.emit(events.ReducedPrecision(), call.site)
    return m.construct("strategy", call)


def _setting(m: Machine, framework: Obj, table: dict[str, str]) -> DTypeInfo | None:
    """Returns the dtype that the framework's precision stands for, if it is one of this table's."""
    given = framework.kwargs.get("precision") or framework.kwargs.get("mixed_precision")
    name = str(given.value) if isinstance(given, Const) else ""
    for flag in ("fp16", "bf16"):
        if truth(m, framework.kwargs.get(flag), absent=False):
            name = flag
    return DTypeInfo(table[name], framework.site, "precision set to") if name in table else None


def _region(m: Machine, framework: Obj) -> Value | None:
    mixed = _setting(m, framework, _MIXED)
    return mixed and scopes.region(m, mixed, framework.site, enabled=Const(True))


def _prepare(m: Machine, framework: Obj, obj: Value) -> None:
    mixed = _setting(m, framework, _MIXED)
    if isinstance(obj, Obj) and obj.role == "optimizer":
        if mixed and mixed.dtype == FLOAT16:
            m.store(obj.slots, SCALER, framework)
    elif module := modules.as_module(obj):
        if true := _setting(m, framework, _TRUE):
            module.role = "module"
            modules.cast(m, module, true, framework.site)
        elif region := _region(m, framework):
            m.store(module.slots, AUTOCAST, region)
        elif any(
            not isinstance(framework.kwargs.get(key, Const(0)), Const) for key in ("precision", "mixed_precision")
        ):
            m.store(module.slots, AUTOCAST, scopes.region(m, None, framework.site, enabled=m.unknown()))


def _record_gpu(m: Machine, framework: Obj, usual: bool) -> None:
    """Records whether a framework takes a GPU, and whether it may run in half precision, where TF32 plays no part."""
    accelerator = framework.kwargs.get("accelerator")
    wanted = usual if accelerator is None else accelerator.text in ("gpu", "cuda", "auto")
    wanted = (wanted or "gpus" in framework.kwargs) and truth(m, framework.kwargs.get("cpu"), absent=False) is False
    if wanted:
        m.emit(events.GpuUse(), framework.site)
    settings = [framework.kwargs[key] for key in ("precision", "mixed_precision", "plugins") if key in framework.kwargs]
    flags = [truth(m, framework.kwargs.get(flag), absent=False) for flag in ("fp16", "bf16")]
    is_float32 = all(is_none(each) or each.number == 32 or each.text in ("32", "32-true", "no") for each in settings)
    if not is_float32 or flags != [False, False]:
        m.emit(events.ReducedPrecision(), framework.site)


@function("lightning", "Trainer")
def _lightning_trainer(m: Machine, call: Call) -> Value:
    return _framework(m, "lightning_trainer", call)


@method("lightning_trainer", "fit")
def _fit(m: Machine, trainer: Obj, call: Call) -> Value:
    _record_gpu(m, trainer, usual=False)
    module = modules.as_module(call.argument(0, "model") or trainer)
    if module is None or module.cls is None:
        m.emit(events.FrameworkBackward(None), call.site)
        return m.unknown()

    def hook(name: str) -> Value:
        found = module.cls.find(name) if module.cls else None
        return m.resolve(m.call(found, Call(name, (module,), {}, call.site, is_open=True))) if found else m.unknown()

    hook("setup")
    hook("configure_model")
    _prepare(m, trainer, module)
    built = _optimizers_in(m, hook("configure_optimizers"))
    region = _region(m, trainer)
    context = scopes.enter(m, region, None) if region else m.context
    loops = (*context.loops, Loop(m.tick(), repeats=True))
    context = context._replace(loops=loops, autocast=context.autocast._replace(outermost=None))
    m.within(context, lambda: hook("training_step"))
    m.emit(events.FrameworkBackward(None), call.site)
    for optimizer in built:
        _prepare(m, trainer, optimizer)
        optimizers.step(m, optimizer, optimizer.site)
    return m.unknown()


def _optimizers_in(m: Machine, value: Value, depth: int = 3) -> list[Value]:
    if value.op == "optimizer":
        return [value]
    return [each for item in items_of(value) for each in _optimizers_in(m, m.resolve(item), depth - 1)] if depth else []


@method("module", "save_hyperparameters")
def _save_hyperparameters(m: Machine, module: Obj, call: Call) -> Value:
    saved = module.slots["hparams"] = m.unknown()
    for name, value in m.frame.scope.slots.items():
        if isinstance(name, str) and value is not module:
            m.set_attribute(saved, name, value, call.site)
    return m.unknown()


@method("module", "manual_backward")
def _manual_backward(m: Machine, module: Obj, call: Call) -> Value:
    return m.emit(events.FrameworkBackward(None), call.site)


@function("lightning accelerate", "Fabric Accelerator")
def _accelerator(m: Machine, call: Call) -> Value:
    framework = _framework(m, "accelerator", call)
    _record_gpu(m, framework, usual=call.op == "Accelerator")
    if "mixed_precision" in call.kwargs:
        m.set_attribute(framework, "mixed_precision", call.kwargs["mixed_precision"], call.site)
    framework.slots["device"] = m.unknown(kind="device")
    return framework


@method("accelerator", "prepare prepare_model prepare_optimizer setup setup_module setup_optimizers")
def _prepare_all(m: Machine, framework: Obj, call: Call) -> Value:
    for obj in call.args:
        _prepare(m, framework, obj)
    if call.is_open:
        return m.unknown()
    return call.args[0] if len(call.args) == 1 else Seq(call.args)


@method("accelerator", "unwrap_model")
def _unwrap(m: Machine, framework: Obj, call: Call) -> Value | None:
    return call.argument(0, "model")


@method("accelerator", "autocast")
def _autocast(m: Machine, framework: Obj, call: Call) -> Value | None:
    return _region(m, framework)


@method("accelerator", "accumulate no_sync no_backward_sync")
def _accumulate(m: Machine, framework: Obj, call: Call) -> Value:
    return scopes.manager(m, "no effect", call.site)


@method("accelerator", "backward")
def _backward(m: Machine, framework: Obj, call: Call) -> Value:
    return m.emit(events.FrameworkBackward(_setting(m, framework, _MIXED)), call.site)


@method("accelerator", "clip_grad_norm_ clip_grad_value_ clip_gradients unscale_gradients")
def _unscale(m: Machine, framework: Obj, call: Call) -> Value:
    m.emit(events.FrameworkUnscale(), call.site)
    return m.unknown()


@function("transformers trl", "TrainingArguments Seq2SeqTrainingArguments SFTConfig")
def _training_arguments(m: Machine, call: Call) -> Value:
    if call.op == "SFTConfig" and is_none(call.kwargs.get("bf16")):  # TRL's default
        call.kwargs = {**call.kwargs, "bf16": Number("not", (call.kwargs.get("fp16", Const(False)),))}
    return _framework(m, "training_arguments", call)


@function("transformers trl", " ".join(TRAINERS))
def _transformers_trainer(m: Machine, call: Call) -> Value:
    return m.construct("trainer", call)


def initialise_trainer(m: Machine, trainer: Obj, call: Call) -> None:
    """Runs the Trainer's `__init__` for a subclass. One that only other files build is taken to train on its data."""
    trainer.args, trainer.kwargs = call.args, call.kwargs
    if call.is_open:
        trainer.kwargs = {"optimizers": m.unknown(), **call.kwargs}
    if trainer.site is None and _may_be_given(trainer.argument(3, "train_dataset")):
        trainer.site, settings = call.site, trainer.argument(1, "args")
        _step_trainer(m, trainer, settings if _is_arguments(settings) else m.unknown("training_arguments"), call)


def _may_be_given(value: Value | None) -> bool:
    return not is_none(value) or (isinstance(value, Const) and value.default)


def _is_arguments(settings: Value | None) -> TypeGuard[Obj]:
    return isinstance(settings, Obj) and settings.role == "training_arguments"


@method("trainer", "train")
def _train(m: Machine, trainer: Obj, call: Call) -> Value:
    settings = trainer.argument(1, "args")
    m.emit(events.FrameworkBackward(None), call.site)
    if _is_arguments(settings):
        if all(truth(m, settings.kwargs.get(key), absent=False) is False for key in ("use_cpu", "no_cuda")):
            _record_gpu(m, settings, usual=True)
        _step_trainer(m, trainer, settings, call)
    return m.unknown()


def _step_trainer(m: Machine, trainer: Obj, settings: Obj, call: Call) -> None:
    """Builds and steps the optimizer that the settings name, unless the trainer has one of its own or adds adapters."""
    model = modules.as_module(trainer.argument(0, "model") or NONE)
    name = settings.kwargs.get("optim", Const("adamw_torch_fused")).text or ""
    package, _, kind = _TRAINER_OPTIMIZERS.get(name, "").partition(".")
    own = [trainer.kwargs[key] for key in _OWN_UPDATE_KEYWORDS if key in trainer.kwargs]
    if model is None or not kind or not all(is_none(each) for given in own for each in items_of(given) or [given]):
        return
    if trainer.cls and any(map(trainer.cls.find, _OWN_UPDATE_METHODS)):
        return
    if package == "torchao" and "optim_args" in settings.kwargs:  # they can ask for stochastic rounding
        return
    params = Seq([modules.parameter_of(m, model, None)], exact=False)
    optimizer = optimizers.build(m, Call(kind, (params,), {"fused": Const("fused" in name)}, trainer.site), package)
    _prepare(m, settings, optimizer)
    optimizers.step(m, optimizer, call.site)


@function("torch timm", "AveragedModel ModelEma ModelEmaV2 ModelEmaV3")
def _averaged(m: Machine, call: Call) -> Value | None:
    """Returns a copy of the model, in its dtype, that keeps a moving average of it."""
    average = layers.deep_copy(m, Call("deepcopy", [call.argument(0, "model") or m.unknown()], {}, call.site))
    m.emit(events.AverageKept(average or NONE), call.site)
    averaging = call.kwargs.get("multi_avg_fn") or call.kwargs.get("avg_fn")
    decay = call.argument(1, "decay") or Const(0.9999)
    if call.op == "AveragedModel":
        decay = averaging.kwargs["decay"] if averaging is not None and "decay" in averaging.kwargs else m.unknown()
    if (
        isinstance(average, Obj)
        and decay.number is not None
        and (weight := modules.parameter_of(m, average, None)).half
    ):
        blend = tensors.apply(m, Call("lerp", (weight, m.unknown(), Const(1 - decay.number)), {}, call.site))
        m.emit(events.HalfStore(weight, blend, outlives_call=True, precision=weight.half, every_step=True), call.site)
    return average


@function("torch", "get_ema_multi_avg_fn get_ema_avg_fn")
def _averaging(m: Machine, call: Call) -> Value:
    averaging = m.unknown()
    averaging.kwargs = {"decay": call.argument(0, "decay") or Const(0.999)}
    return averaging


@function("torch", "all_reduce reduce all_gather all_gather_into_tensor")
def _collective(m: Machine, call: Call) -> Value:
    return m.emit(events.Collective(), call.site)


@function("torch", "fully_shard FullyShardedDataParallel")
def _shard(m: Machine, call: Call) -> Value | None:
    """Returns the module. A policy changes the dtype that it computes in, and not that of the weights it steps."""
    if call.is_open or not is_none(call.argument(6, "mp_policy", "mixed_precision")):
        m.emit(events.ReducedPrecision(), call.site)
    return call.argument(0, "module")


@function("torch", "spawn start_processes")
def _spawn(m: Machine, call: Call) -> Value | None:
    worker, given = call.argument(0, "fn"), call.argument(1, "args") or Seq([])
    if not isinstance(worker, UserFunction | Partial | UserClass) or not isinstance(given, Seq):
        return None
    m.call(worker, Call("", (Const(0, default=True), *given.items), {}, call.site, not given.exact))
    return m.unknown()
