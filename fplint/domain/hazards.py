"""A hazard is what the profiler saw go wrong at one place in a run. Its code is FP9xx."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HazardKind:
    code: str
    name: str
    page: str


@dataclass(frozen=True)
class Hazard:
    code: str
    layer: str  # the innermost module's path
    message: str
    file: str | None
    line: int | None
    recipes: tuple[str, ...]  # under which it happens
    value: float  # the number in the message


def _kind(code: str, name: str, summary: str, why: str, instead: str) -> HazardKind:
    found = "Reported by `fplint profile`, from a run of the model."
    return HazardKind(code, name, f"{summary}\n\n{found}\n\n## Why\n\n{why}\n\n## What to do\n\n{instead}\n")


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
    "An fp16 value comes within a factor of 4 of overflowing.",
    "Peaks vary from input to input, so another input may overflow where this one did not.",
    "Treat it as an overflow, or profile many more batches of real inputs.",
)
UNDERFLOW = _kind(
    "FP903",
    "underflow",
    "A tensor is too small for fp16, and loses its digits or flushes to zero.",
    "Under 6.1e-5 fp16 keeps ever fewer digits, and under 3e-8 it keeps none.",
    "Rescale the values, compute that line in FP32, or use bf16.",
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

HAZARDS = {kind.code: kind for kind in list(globals().values()) if isinstance(kind, HazardKind)}

# fp16 is advised only where its largest number is this many times the largest value seen.
REQUIRED_HEADROOM = 4.0
