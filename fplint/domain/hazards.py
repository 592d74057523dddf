"""A hazard is what the profiler or the watcher saw go wrong at one place in a run. Its code is FP9xx."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HazardKind:
    code: str
    name: str
    page: str
    advice: str


@dataclass(frozen=True)
class Hazard:
    code: str
    layer: str  # the innermost module's path
    message: str
    file: str | None
    line: int | None
    recipes: tuple[str, ...]  # under which it happens
    value: float  # the number in the message


_PROFILE, _RUN = "`fplint profile`", "`fplint run`"


def _kind(code: str, name: str, summary: str, why: str, instead: str, by: str = _PROFILE) -> HazardKind:
    found = f"Reported by {by}, from a run of the model."
    page = f"{summary}\n\n{found}\n\n## Why\n\n{why}\n\n## What to do\n\n{instead}\n"
    return HazardKind(code, name, page, instead)


OVERFLOW = _kind(
    "FP901",
    "overflow",
    "A value passes the largest number that its format holds.",
    "Past 65,504 an fp16 value becomes infinite. The result is then NaN or, where a later division or clamp swallows "
    "the infinity, finite and wrong.",
    "Compute that line in FP32 with `.float()`, keep the layer wide with an override, or use bf16.",
)
LOW_HEADROOM = _kind(
    "FP902",
    "low-headroom",
    "An fp16 value comes within a factor of 4 of overflowing, or grows so that it soon will.",
    "Peaks vary from input to input, so another input may overflow where this one did not.",
    "Compute that line in FP32, use bf16, or stop the growth, as by normalising attention's queries and keys.",
    f"{_PROFILE} and {_RUN}",
)
UNDERFLOW = _kind(
    "FP903",
    "underflow",
    "A tensor is too small for fp16, and loses its digits or flushes to zero.",
    "Under 6.1e-5 fp16 keeps ever fewer digits, and under 3e-8 it keeps none.",
    "Rescale the values (gradients with a `GradScaler`), compute that line in FP32, or use bf16.",
    f"{_PROFILE} and {_RUN}",
)
CANCELLATION = _kind(
    "FP904",
    "cancellation",
    "Large terms cancel, so the rounding of the operands dominates the result.",
    "A difference that is 1,000 times smaller than its operands has 1,000 times their relative error.",
    "Centre the data first, use a formula without the subtraction, or keep the operands wide.",
)
ROUNDED_INTEGERS = _kind(
    "FP905",
    "rounded-integers",
    "A matmul or a cast rounds whole numbers, such as positions.",
    "TF32 and fp16 hold every integer up to 2,048, and bf16 up to 256. Past that, neighbouring positions merge.",
    "Keep them in FP32 and multiply elementwise (`a[:, None] * b`), which never uses a tensor core, "
    "or give the layer an fp32 override.",
)
FLIPPED_CHOICE = _kind(
    "FP906",
    "flipped-choice",
    "A top-k, argmax or sort picks other elements than it does in FP64.",
    "A choice is not continuous: a small error changes the neighbour, token or expert that is picked.",
    "Compute the scores in FP32 with TF32 off. For `cdist`, centre the points or pass "
    '`compute_mode="donot_use_mm_for_euclid_dist"`.',
)
LOST_SPREAD = _kind(
    "FP907",
    "lost-spread",
    "An output rides on a large offset, and its error swamps the differences between its rows.",
    "Rounding is relative to the whole value. Scores near 1, or points far from the origin, can be accurate to three "
    "digits and still lose the differences that they are used for.",
    "Subtract the offset before the narrow ops and add it back in FP32, or keep the last layer wide.",
)
TIED_SCORES = _kind(
    "FP908",
    "tied-scores",
    "Scores that differ in FP32 tie for first place.",
    "Between 0.5 and 1, bf16 has 128 values and fp16 has 1,024. A confident sigmoid rounds many scores to one value, "
    "and their order is then arbitrary.",
    "Call `.float()` before the sigmoid or softmax, rank by the logits, or keep the last layer wide.",
)
CHANGED_INTEGERS = _kind(
    "FP909",
    "changed-integers",
    "Many elements of an integer or boolean output differ from FP64's.",
    "An id that is off by one is another id. A few near a boundary change under any rounding, but not this many.",
    "Do the arithmetic on ids in integers, or compute it in FP32.",
)
ERROR_SOURCE = _kind(
    "FP910",
    "error-source",
    "A line's rounding makes up much of the error of a recipe that misses the budget, or makes its first NaN.",
    "Most of a model's error often comes from one or two lines, such as a running sum, a grid of positions or a cast. "
    "The rest of the model can stay narrow if those do not.",
    "Make the repair that the report gives, which was measured by a rerun, or apply a plan that keeps the module wide.",
)
LOST_UPDATES = _kind(
    "FP911",
    "lost-updates",
    "Most elements of a weight or a running average do not move, since their steps are rounded away.",
    "A step under half of the spacing changes nothing. In bf16 that is any step under 1/512 of the value, and in fp16 "
    "under 1/4,096. The loss may still fall, since a few elements move.",
    "Keep the weights, the optimizer's state and averages in FP32, and run the forward pass under `torch.autocast`.",
    _RUN,
)
STALLED_TOTAL = _kind(
    "FP912",
    "stalled-total",
    "A total has stopped growing: what is added is under half of its spacing.",
    "Adding 1 stops at 256 in bf16, at 2,048 in fp16 and at 16,777,216 in FP32.",
    "Keep the total in a Python number, or in a float64 or int64 tensor.",
    _RUN,
)
LOSSY_WRITE = _kind(
    "FP913",
    "lossy-write",
    "A merge, a load or a cast into 16 bits loses what it was to carry.",
    "A small adapter vanishes in bf16 weights, values near one number merge, and `Optimizer.load_state_dict` casts "
    "FP32 state to its weights' dtype. Nothing shows the loss afterwards.",
    "Keep that tensor in FP32: cast it before the merge or the load, or put an optimizer's saved state back after it.",
    _RUN,
)
LOSS_FLOOR = _kind(
    "FP914",
    "loss-floor",
    "An output's spacing is nearly as large as its distance from the target, which puts a floor under the loss.",
    "Near 300, bf16 holds only every second whole number. Rounding alone then gives a squared error of 1/3.",
    "Run the last layer in FP32, outside autocast, or subtract the targets' offset.",
    _RUN,
)
SCALE_COLLAPSE = _kind(
    "FP915",
    "scale-collapse",
    "A `GradScaler` has skipped so many steps that its scale is near 1 or under it.",
    "It halves the scale whenever a gradient is not finite. At a low scale most other gradients underflow.",
    "Compute the line that overflows in FP32, average the loss and do not sum it, or use bf16.",
    _RUN,
)
FAILED_STEP = _kind(
    "FP916",
    "failed-step",
    "A step's loss or gradient is NaN or infinite.",
    "The cause is `data` if the step was given such a value, `precision` if it is finite in FP64, and `maths` if not.",
    "For `precision`, make the repair that was tried. For `maths`, guard the op. For `data`, check the batch.",
    _RUN,
)
DIVERGENCE = _kind(
    "FP917",
    "divergence",
    "Two implementations first compute different values on this line.",
    "Both ran in FP64, where rounding vanishes, so the difference lies in their maths, constants or weights.",
    "Compare this line with the other side's. The fault may also lie a line before or after it.",
    "`fplint compare`",
)

HAZARDS = {kind.code: kind for kind in list(globals().values()) if isinstance(kind, HazardKind)}

# fp16 is advised only where its largest number is this many times the largest value seen.
REQUIRED_HEADROOM = 4.0
