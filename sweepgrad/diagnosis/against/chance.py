"""Do both commands make the same use of random numbers? A replay holds those at one value in each update."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.against.aspect import OtherExamples, OtherForward, side_by_side
from sweepgrad.diagnosis.against.gather import draws_of
from sweepgrad.diagnosis.answers import Aspect, Remark, Side
from sweepgrad.diagnosis.evidence import Course, Evidence, samples
from sweepgrad.ledger import Replay, Role
from sweepgrad.ledger.against import Draw, FirstForward

DROPOUT, DRAWS = "dropout", "random numbers"


def aspects(evidence: Evidence) -> Iterator[Aspect]:
    runs = [evidence.replays.get(role) for role in (Role.EXACT, Role.TWIN)]
    own, other = (run.first(FirstForward) if run else None for run in runs)
    if own is None or other is None or evidence.against is None:
        return
    draws, apart = [draws_of(run) for run in runs], evidence.against.by_chance
    if own.dropout or other.dropout:
        yield (dropout := _dropout(evidence, own, other, [] if any(draws) else apart))
        apart = [] if dropout.answer == "differs" else apart
    if any(draws):
        yield _draws(evidence, draws[0], draws[1], apart)


def _dropout(evidence: Evidence, own: FirstForward, other: FirstForward, apart: list[int]) -> Aspect:
    """`apart`: the updates that differ, where it kept every value and so only scaled them."""
    courses = side_by_side(evidence)
    sides = [_side(course, run) for course, run in zip(courses, (own, other), strict=True)]
    differs = Aspect(DROPOUT, sides[0], sides[1], "differs", OtherForward)
    if _rates(own) != _rates(other):
        return differs
    fused = [sum(not call.size for call in run.dropout) for run in (own, other)]
    if fused[0] != fused[1]:
        doubt = Remark("dropout_fused", "Where in the model dropout stands: only one command has it in a fused kernel.")
        return Aspect(DROPOUT, sides[0], sides[1], "agrees", doubt=doubt)
    sizes = [_mask_for_an_example(course, run) for course, run in zip(courses, (own, other), strict=True)]
    if sizes[0] != sizes[1] and _have_the_same_shapes(evidence, own, other):
        texts = [f"{side.value}, with {size:g} draws for an example" for side, size in zip(sides, sizes, strict=True)]
        return replace(differs, own=Side(texts[0], sides[0].site), other=Side(texts[1], sides[1].site))
    if apart:
        sentence = "dropout stands at another place: where both keep every value, the gradients differ. It is {own}, "
        return replace(differs, step=apart[0], sentence=sentence + "and in the other command {other}")
    return Aspect(DROPOUT, sides[0], sides[1], "agrees")


def _rates(run: FirstForward) -> Counter[str]:
    return Counter(f"{call.rate:.4g}" for call in run.dropout)


def _side(course: Course, run: FirstForward) -> Side:
    words = [rate if count == 1 else f"{rate} in {count} places" for rate, count in sorted(_rates(run).items())]
    text = wording.listed(words) or "none"
    if in_eval_mode := next((piece.in_eval_mode for piece in samples.pieces(course.updates[0])), None):
        text += f", with {wording.listed(in_eval_mode)} in eval mode"
    return Side(text, run.dropout[0].site if run.dropout else course.updates[0].backward_site)


def _mask_for_an_example(course: Course, run: FirstForward) -> float:
    examples = sum(piece.size or piece.shape[0] for piece in course.updates[0].backwards[0][0].pieces[:1])
    return sum(call.size for call in run.dropout) / (examples or 1)


def _have_the_same_shapes(evidence: Evidence, own: FirstForward, other: FirstForward) -> bool:
    """Or else a mask may be larger through padding, or be shared by another number of examples."""
    first = [course.updates[0].backwards[0][0].pieces[:1] for course in side_by_side(evidence)]
    if not all(first) or any(piece.shape[0] != (piece.size or piece.shape[0]) for (piece,) in first):
        return False
    examples = [piece.shape[0] for (piece,) in first]
    for_each = all(call.size % n == 0 for run, n in zip((own, other), examples, strict=True) for call in run.dropout)
    shapes = [sorted((layer.tensor, layer.shape) for layer in run.layers) for run in (own, other)]
    same_inputs = first[0][0].shape[1:] == first[1][0].shape[1:]
    return for_each and same_inputs and shapes[0] == shapes[1] and not evidence.other_batch


def _draws(evidence: Evidence, own: list[Draw], other: list[Draw], apart: list[int]) -> Aspect:
    sides = [Side(_in_words(draws), draws[0].site if draws else None) for draws in (own, other)]
    before_the_model = any(draw.before_the_model for draw in (*own, *other))
    # Uniform numbers can stand for whole ones or for a coin, and hardly for normal ones.
    normal = [any(draw.distribution == "normal" for draw in draws) for draws in (own, other)]
    all_in_torch = all(draw.site for draw in (*own, *other))
    unlike = not (own and other) or (normal[0] != normal[1] and all_in_torch)
    if apart and unlike:
        sentence = "the two draw other random numbers in training: {own} here, and {other} in the other command"
        kind = OtherExamples if before_the_model else OtherForward
        return Aspect(DRAWS, sides[0], sides[1], "differs", kind, apart[0], sentence=sentence)
    if apart:
        places = " and ".join(side.site for side in sides if side.site)
        text = (
            f"Both commands draw random numbers{wording.at(places)}, and given the same ones, they differ in "
            f"{wording.updates(apart)}. That is another probability or range, or the same one written otherwise, as "
            "`r < p` and `r > 1 - p` are. Write it alike in both."
        )
        return Aspect(DRAWS, sides[0], sides[1], "unknown", doubt=Remark("draws_used_otherwise", text))
    if not unlike:
        return Aspect(DRAWS, sides[0], sides[1], "agrees")
    order = evidence.replays[Role.TWIN].first(Replay)
    if before_the_model and order and not order.by_index:
        text = "The commands draw other random numbers before the model, and their examples have no indices in common."
        doubt = Remark("draws_before_the_model", f"{text} Turn augmentation off in both for the audit.")
        return Aspect(DRAWS, sides[0], sides[1], "unknown", doubt=doubt)
    return Aspect(DRAWS, sides[0], sides[1], "does not apply")


def _in_words(draws: list[Draw]) -> str:
    found = (draw.distribution + (" before the model" if draw.before_the_model else "") for draw in draws)
    return wording.listed(list(dict.fromkeys(found))) or "none"
