"""The places where a script may be told its layout: in its command, its options and its files.

A name only says which to try first. What a number really sets is decided by running the script.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sweepgrad.ledger.flags import Flag
from sweepgrad.secrets.credentials import words_of

Kind = Literal[
    "batch", "accum", "ranks", "nodes", "peers", "replicas", "unnamed", "amp",  # of the layout
    "depth", "width", "heads", "length", "evaluation",  # that only a small copy changes
]  # fmt: skip
DEGREES = ("peers", "replicas")  # the sizes of a mesh
Roles = Mapping[str, Kind]  # by their last words: names that say nothing, and what the code does with them

# These match a name in lower case, with _ between its words.
NOT_FOR_TRAINING = re.compile(r"(^|_)(e?val[a-z]*|test|dev|predict|infer[a-z]*|log[a-z]*|ghost|virtual|norm)(_|$)")
# Without a DataLoader, a trial with longer sequences looks like one with more of them.
A_LENGTH = re.compile(r"len(gth)?(_|$)|(^|_)(bptt|block|context|ctx|horizon|time_?steps)(_|$)")
AN_EVALUATIONS_SIZE = re.compile(r"(^|_)(e?val|validation)_(max_)?(tokens|iters|batches)$")
KINDS: dict[Kind, re.Pattern[str]] = {
    "accum": re.compile(
        r"acc?um|(^|_)(grad(ient)?_acc|acc_(steps|iter|grad)|gas?$|update_freq|iter_size|micro_?(steps|batches))"
    ),
    "batch": re.compile(
        r"batch(?!es|norm|ed|_(idx|index|first|dim))|(^|_)(m?bs|bsz|gbs)(_|$)|^b$|s_per_(gpu|device|step|train_step)"
        r"|(^|_)n(um)?_envs$"
    ),
    "ranks": re.compile(
        r"^((num|n)_?)?(gpus|devices|procs?|processes|replicas)(_per_node)?$|^(n|num)_?gpu$|^world(_size)?$"
    ),
    "nodes": re.compile(r"^((num|n)_?)?(nodes|machines)$"),
    "peers": re.compile(r"^(tp|tensor_(model_)?parallel(ism)?)(_size|_degree)?$"),
    "replicas": re.compile(r"^(dp|data_parallel(ism)?)(_shard|_replicate)?(_size|_degree)?$"),
    "depth": re.compile(r"^((num|n)_?(hidden_|encoder_|decoder_)?(layers?|blocks)|depth|layers)$"),
    "width": re.compile(
        r"^(n_?embd|d_model|(model|hidden|embed(ding)?|intermediate)_(dim|size)|emsize|hidden|width|dim)$"
    ),
    "heads": re.compile(r"^((num|n)_?(attention_|kv_|key_value_)?heads?|heads|n_query_groups)$"),
    "length": re.compile(r"^((model_)?max_)?(seq(uence)?|context|cutoff)_len(gth)?$|^(model_)?max_length$"),
    "amp": re.compile(
        r"^(accelerate_|use_|enable_)?(b?fp?|half|autocast|(amp|torch|autocast|train)_dtype|dtype|amp|(mixed_)?precision)$"
    ),
}
PLAIN_ACCUMULATION = re.compile(
    r"((num|n)_)?(grad(ient)?_)?acc(um(ulat(e|ion))?)?(_grad)?(_(steps?|iters?|batches))?|update_freq|gas"
)
PRECISIONS = ("fp32", "bf16", "fp16")
SPELLINGS = [  # of those three
    PRECISIONS,
    ("float32", "bfloat16", "float16"),
    ("32-true", "bf16-mixed", "16-mixed"),
    ("32-true", "bf16-true", "16-true"),
    ("32", "bf16", "16"),
    ("fp32", "amp_bf16", "amp"),
]
OPPOSITES = {"true": "false", "True": "False", "1": "0", "yes": "no"}
WITH_ITS_VALUE = re.compile(r"((?:\+\+?|--?)?([A-Za-z_][\w./-]*)=|-([A-Za-z])(?=\d+$))(.*)")
FLAG = re.compile(r"--?([A-Za-z_][\w.-]*)")

YACS_KEY = re.compile(r"([A-Z_]+(?:\.[A-Z_]+)+)")  # as in SOLVER.IMS_PER_BATCH 16


class Option(NamedTuple):
    """One that the script's parser has, with the whole number that it came out as. -1 leaves it to the script."""

    name: str
    flags: list[str]
    value: int
    comes_last: bool


@dataclass(frozen=True)
class Setting:
    """
    Attributes:
        before: what stands in front of the value, in its word; in a file, `FILE:LINE:COLUMN=`.
        word: the place in the command of the word that it is in, or, for a default, of the word to add.
    """

    kind: Kind
    origin: Literal["command", "default", "file"]
    label: str  # what a message puts in front of the value
    value: str
    before: str
    word: int = 0
    name: str = ""
    source: str = "the script's default"  # of an option that the command leaves out

    @property
    def number(self) -> int:
        return int(self.value)

    def shown(self, value: object = None) -> str:
        return f"{self.label}{self.value if value is None else value}"


def last_words(name: str) -> str:
    """`--trainer.batchSize` and `BATCH_SIZE` both give `batch_size`."""
    return words_of(name.rpartition(".")[2])


def kind_of(name: str, roles: Roles | None = None) -> Kind | None:
    if NOT_FOR_TRAINING.search(words_of(name)):
        return "evaluation" if AN_EVALUATIONS_SIZE.search(words_of(name)) else None
    last = last_words(name)
    return next((kind for kind, pattern in KINDS.items() if pattern.search(last)), (roles or {}).get(last))


def plainly_accumulates(name: str) -> bool:
    """`--grad_accum_steps` does. `--ema_accum` may."""
    return bool(PLAIN_ACCUMULATION.fullmatch(last_words(name)))


def in_command(words: Sequence[str], options: Sequence[Option] = (), roles: Roles | None = None) -> Iterator[Setting]:
    """The whole numbers among its flags, Hydra-style keys, variables and positional arguments."""
    for place, name, label, before, value in _values(words):
        if not re.fullmatch(r"[1-9]\d{0,8}", value):
            continue
        flag = label.rstrip(" =")
        meant = (o for o in options if o.value == int(value) and (_takes(o, flag) if name else not o.flags))
        name = next((option.name for option in meant if kind_of(option.name)), name)
        if kind := _kind_of_a_number([name], roles):
            yield Setting(kind, "command", label, value, before, place, name)


def defaults(words: Sequence[str], first_argument: int, options: Sequence[Option], roles: Roles) -> Iterator[Setting]:
    """The options that the command leaves out."""
    typed = [label.rstrip(" =") for _, name, label, _, _ in _values(words) if name]
    for option in options:
        kind = _kind_of_a_number([option.name, *sorted(option.flags, key=len)[-1:]], roles)
        if kind and option.flags and not any(_takes(option, flag) for flag in typed):
            flag = max(option.flags, key=len)
            place = len(words) if option.comes_last else first_argument
            yield Setting(kind, "default", f"{flag} ", str(option.value), f"{flag}=", place, option.name)


def precisions(words: Sequence[str]) -> Iterator[tuple[Setting, str | None, str]]:
    """Each word that chooses one: the precision, if it names it, and a placeholder to stand in its place."""
    valued = {place: found for place, *found in _values(words)}
    for place, word in enumerate(words):
        name, label, before, value = valued.get(place, ("", "", "", ""))
        spellings = next((some for some in [*SPELLINGS, ("no",)] if value in some), None)
        if flag := FLAG.fullmatch(word):
            follows = "".join(words[place + 1 : place + 2])
            has_a_value = follows.lower() in {*sum(SPELLINGS, ()), *OPPOSITES, *OPPOSITES.values()}
            if kind_of(flag[1]) == "amp" and not has_a_value and _named_by(word) != "fp32":
                yield Setting("amp", "command", "", word, "", place), _named_by(word), f"{{amp:fp32=:*={word}}}"
        elif kind_of(name) == "amp":
            setting = Setting("amp", "command", label, value, before, place, name)
            if value in OPPOSITES and _named_by(name) != "fp32":
                yield setting, _named_by(name), f"{{amp:fp32={OPPOSITES[value]}:*={value}}}"
            elif spellings and not _named_by(name):
                if value == "no" or (spellings is PRECISIONS and "mixed" in name.lower() and value != "fp32"):
                    spellings = ("no", *PRECISIONS[1:])  # as Accelerate has it
                cases = "".join(f":{a}={b}" for a, b in zip(PRECISIONS, spellings, strict=True) if a != b)
                yield setting, PRECISIONS[spellings.index(value)], f"{{amp{cases}}}"


def precisions_left_out(words: Sequence[str], flags: Sequence[Flag]) -> Iterator[tuple[Setting, str]]:
    """The parser's flags that may choose one, each with a placeholder that is empty for fp32."""
    for flag in flags:
        if kind_of(flag.name) != "amp" or not flag.spellings or flag.takes == "off" or _named_by(flag.name) == "fp32":
            continue
        spelling, named = max(flag.spellings, key=len), _named_by(flag.name)
        setting = Setting("amp", "default", "", "", "", len(words), flag.name)
        if named or flag.takes in ("on", "on or off"):
            yield setting, f"{{amp:{named}?{flag.spellings[0]}}}" if named else f"{{amp:fp32=:*={flag.spellings[0]}}}"
        elif choices := set(flag.choices or ()):
            _, spelt = max((len(choices.intersection(some)), some) for some in SPELLINGS)
            cases = (f":{amp}?{spelling}={own}" for amp, own in zip(PRECISIONS[1:], spelt[1:], strict=True))
            yield setting, f"{{amp{''.join(cases)}}}"


def _kind_of_a_number(names: list[str], roles: Roles | None) -> Kind | None:
    """`unnamed` if none of its names says what it is. None if it can be no part of the training's layout."""
    if kind := next(filter(None, (kind_of(name, roles) for name in names)), None):
        return None if kind == "amp" else kind
    words = words_of(names[0])
    return None if NOT_FOR_TRAINING.search(words) or A_LENGTH.search(words) else "unnamed"


def _named_by(name: str) -> str | None:
    return next((precision for precision in PRECISIONS if precision in name.lower()), None)


def _takes(option: Option, flag: str) -> bool:
    """argparse lets a long flag be cut short."""
    return any(own == flag or (flag.startswith("--") and own.startswith(flag)) for own in option.flags)


def _values(words: Sequence[str]) -> Iterator[tuple[int, str, str, str, str]]:
    """For each word that is no bare flag: its place, name, label, what stands before its value, and that value."""
    for place, word in enumerate(words):
        if joined := WITH_ITS_VALUE.fullmatch(word):
            yield place, joined[2] or joined[3], joined[1], joined[1], joined[4]
        elif not FLAG.fullmatch(word):
            previous = words[place - 1] if place else ""
            named = FLAG.fullmatch(previous) or YACS_KEY.fullmatch(previous)
            yield (place, named[1], f"{previous} ", "", word) if named else (place, "", "the argument ", "", word)
