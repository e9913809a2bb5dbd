"""Find tokens and passwords, by the name that they are given under or by their shape."""

import contextlib
import itertools
import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

Found = Iterator[tuple[str, Any]]  # each one's name and value
SHORTEST_UNCOMMON = 6  # characters. Any shorter value may stand in other text by chance.
LONGEST_WITHOUT_DASHES = 30  # In a longer value, such as a UUID, dashes are taken to part one token and not words.
SHORTEST_HOOK_NAME = 8  # characters in the part of a webhook's address that may be quoted alone


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


# These match a name in lower case, with _ between its words.
_ISSUER = _any_of(
    "api access auth secret private session refresh bearer oauth client account service app license signing encryption "
    "subscription security master admin bot sas hf hub huggingface face wandb comet neptune mlflow openai anthropic "
    "github gh gitlab git slack aws azure kaggle"
)
PASSWORD = re.compile(r"passw(or)?d|passphrase|secrets?(_|$)|(^|(db|user|admin|smtp|ftp|sql|proxy)_)(pass|pwd|pw)$")
CERTAIN = re.compile(rf"(^|_){_ISSUER}_?(token|key)s?(_|$)|^token$|credential|(^|_)(creds|auth|authorization)$")
LIKELY = re.compile(rf"(token|(^|_){_any_of('pass pwd pw pin pat jwt cookie bearer sig signature login')})$")
POSSIBLE = re.compile(r"token(?!i[sz])|keys?(_|$)|(^|_)auth_")
OF_A_VOCABULARY = re.compile(
    rf"(^|_){_any_of('pad eos bos eot unk sep cls mask start end stop special image placeholder per next')}_token$"
)
ABOUT_ONE = re.compile(
    rf"_{_any_of('file path dir name env var len length size dim type mode url user username prob rate ratio')}$"
)
HINT = re.compile(r"token|key|pass|pw|secret|cred|auth|pin|pat|jwt|cookie|bearer|sig|login", re.IGNORECASE)

NO_VALUE = re.compile(r"(?i:true|false|none|null|yes|no|on|off|auto|)|<.*>|\[[A-Z]+\]|\{\w*\}|\$[A-Z_]+|\*+")
FILLED_IN = re.compile(r"""\$\{(oc\.|\w+:\?\})|<hidden:|^["']?(\w+ )?\$\{\w+\}["']?$""")
FILE = re.compile(r"[\w.~/-]+\.(py|json|ya?ml|toml|txt|pem|key|csv)")
NUMBER = re.compile(r"[-+]?(\d{1,8}(\.\d*)?|\.\d+)(e[-+]?\d+)?")
IN_FRONT_OF_A_HOST = re.compile(r"://[^\s/:@]*:([^\s/]+)@")
ADDRESS = re.compile(r"""https?://[^\s/?"']+([^\s"'<>\\]*)""")
NOTIFIES = re.compile(r"hook|notif|callback|alert|ntfy|dsn", re.IGNORECASE)
SHAPES = [
    ("password", IN_FRONT_OF_A_HOST),
    ("token", re.compile(r"://([\w-]{16,})(?::[\w-]*)?@")),
    ("token", re.compile(r"\b(?:[Bb]earer|Basic|Token) (?![a-z-]+\b(?![.=]\w)|[\d.]{1,8}\b)([\w.~+/=-]{6,})")),
    ("token", re.compile(r"hooks\.slack\.com/services/([\w/]+)")),
    ("webhook", re.compile(r"(?i:/(?:web)?hook\w*|/incomingwebhook|/with/key)/(?:[\w@-]+/)*?([\w-]{16,})(?![\w./-])")),
    ("token", re.compile(r"/bot(\d{5,}:[\w-]{20,})")),
    ("private_key", re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?-----END [A-Z ]*KEY-----)", re.DOTALL)),
    ("hf_token", re.compile(r"(?<![A-Za-z0-9])((?:hf|api_org)_(?:(?=[a-z]*[A-Z\d])[^\W_]{16,}|[a-z]{30,}))")),
    ("api_key", re.compile(r"(?<![\w-])((?:sk-|[sr]k_live_|AIza|wandb_v1_)(?=[\w-]*[A-Z\d])[\w-]{16,})")),
    ("token", re.compile(r"\b((?:gh[pousr]_|github_pat_|glpat-|xox[abprs]-|ya29\.|pypi-Ag)[\w-]{12,})")),
    ("token", re.compile(r"\b(A[KS]IA[A-Z\d]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)")),
]
# As in a command, a query string, JSON, a printed list of arguments, or Python.
PAIR = re.compile(
    r"""(?<![\w.-])(?=(?P<name>[\w.-]{2,80})(?:
        (?:\\*["']\]?\s*[:=,]|(?::\s*str)?\s*[:=(]|\s)\s*b?(?P<quote>\\*["'])
            (?P<quoted>.{1,4000}?)(?:(?<!\\)(?P=quote)|\Z)
        |(?P<sign>=|:\s?|\ +)(?P<bare>[^\s"'\\&;,(){}\[\]]++)(?![(\[{])
    ))""",
    re.VERBOSE,
)


def words_of(name: str) -> str:
    """`--hfToken` and `HF.TOKEN2` both give `hf_token`."""
    return "_".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def is_common(value: str) -> bool:
    """A short word or number, which other text may well hold by chance."""
    return len(value) < SHORTEST_UNCOMMON or bool(re.fullmatch(r"[A-Za-z]{,11}|[\d.]{,11}", value))


def _looks_random(value: str) -> bool:
    runs = re.findall(r"[A-Za-z\d]{12,}", value.replace("-", "") if len(value) > LONGEST_WITHOUT_DASHES else value)
    return any(len(re.findall(r"\d+|[a-z][A-Z]{2}", run)) > 1 or re.search(r"\d{4}", run) for run in runs)


def is_opaque(value: str) -> bool:
    """Long and random enough to be a token, whatever its name. A commit's or a file's hash is not."""
    if re.fullmatch(r"[\da-f]{40}|[\da-f]{64}|[\d_-]+", value) or not re.fullmatch(r"[\w@+=:%-]{16,}", value):
        return False
    longest = max(re.findall(r"[A-Za-z\d]*", value), key=len)
    is_uuid = re.search(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", value)
    return bool(is_uuid) or len(re.findall(r"\d[A-Za-z]|[a-z][A-Z]{2}", longest)) > 2


def in_addresses(name: str, text: str) -> Found:
    """The parts of URLs that let anyone who has them in, as a webhook's do."""
    if "://" not in text or FILLED_IN.search(text):
        return
    yield from ((name or "password", value) for value in IN_FRONT_OF_A_HOST.findall(text))
    for address in ADDRESS.finditer(text):
        parts = re.split(r"[/?&=#]", address[1])
        secret = [part for part in parts if is_opaque(part)]
        if not secret and (NOTIFIES.search(name) or "hook" in address[0].lower()):
            # Any of it may be the secret. An error may quote its path alone.
            names = [part for part in parts if len(part) >= SHORTEST_HOOK_NAME and "hook" not in part]
            secret = [address[0], *names[-1:]]
        yield from ((name or "address", part) for part in secret)


def _is_a_path(value: str) -> bool:
    return bool(FILE.fullmatch(value) or (re.fullmatch(r"(~|\.{0,2})/[\w./-]*", value) and not _looks_random(value)))


def _names_a_file(value: str) -> bool:
    """So surely that even a password's name does not make it a secret."""
    return bool(FILE.fullmatch(value)) or ("/" in value and os.path.exists(value))


def is_secret(name: str, value: str) -> bool:
    """The less the name says, the more the value must look the part."""
    if not HINT.search(name) or NO_VALUE.fullmatch(value.strip()) or FILLED_IN.search(value):
        return False
    whole, last = words_of(name), words_of(name.rpartition(".")[2])
    if ABOUT_ONE.search(f"_{last}") or OF_A_VOCABULARY.search(whole) or name == "PWD" or _names_a_file(value):
        return False
    if PASSWORD.search(whole) or PASSWORD.search(last):
        return True
    if _is_a_path(value):
        return False
    if CERTAIN.search(whole) or CERTAIN.search(last):
        return not NUMBER.fullmatch(value) or (value.isdigit() and len(value) >= SHORTEST_UNCOMMON)
    if LIKELY.search(whole):
        return len(value) >= SHORTEST_UNCOMMON and not re.fullmatch(r"[a-z_ ]{,11}|[\d.]+\.\d*", value)
    return bool(POSSIBLE.search(whole)) and _looks_random(value) and "://" not in value


def is_harmless(value: str) -> bool:
    """Of a value from the environment: a number, a short word, or a path, with or without a script's arguments."""
    if len(value) < SHORTEST_UNCOMMON or NUMBER.fullmatch(value) or re.fullmatch(r"[a-z]{,7}|[bf]+loat\d+", value):
        return True
    first = re.split(r"[ :]", value)[0]
    return os.path.exists(value) or os.path.exists(first) or _is_a_path(first)


def pairs(text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Each place where a name is given a secret, and which group of the match holds it."""
    if not HINT.search(text):
        return
    for match in PAIR.finditer(text):
        name, group = match["name"], "quoted" if match["quote"] else "bare"
        spaced = text[match.end("name")] == " " and "=" not in text[match.end("name") : match.start(group)]
        is_pair = not match[group].startswith("-") and (name.startswith("-") or not spaced)
        if is_pair and is_secret(name, match[group]):
            yield match, group


def in_text(text: str) -> Found:
    """In output or source code, where most that follows the word `token` is prose or a variable."""
    for name, shape in SHAPES:
        yield from ((name, value) for value in shape.findall(text) if not FILLED_IN.search(value))
    for match, group in pairs(text):
        name, value = match["name"], match[group]
        if group == "quoted":
            is_plain = is_common(value) or re.fullmatch(r"[a-z_ ]+|[A-Z_]+", value)
            assigned = "," not in text[match.end("name") : match.start(group)]
            sure = not is_plain or (assigned and words_of(name) != "token")
        elif match["sign"] == "=" and (name.isupper() or name[0] == "-" or text[: match.start()][-1:] in tuple("?&;")):
            sure = True
        else:
            sure = not is_common(value) and (not re.fullmatch(r"[A-Za-z_.:-]+", value) or _looks_random(value))
        if sure and not re.match(r"[Bb]earer |Basic |Token ", value):
            yield name, value


def in_setting(name: str, value: Any) -> Found:
    """In a key's value, which may be nested, JSON, or a command line."""
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from in_setting(f"{name}.{inner}".lstrip("."), item)
    elif isinstance(value, list):
        yield from _in_flags([str(item) for item in value])
        for item in value:
            yield from in_setting(name, item)
    elif isinstance(value, str):
        yield from _in_string(name, value)
    elif isinstance(value, int | float) and is_secret(name, str(value)):
        yield name, value


def _in_string(name: str, text: str) -> Found:
    if text.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            yield from in_setting(name, json.loads(text))
            return
    if is_secret(name, text):
        unquoted = re.sub(r"""^(["'])(.+)\1$""", r"\2", text)  # A script's own Hydra takes these quotes off.
        yield name, re.sub(r"^([Bb]earer|Basic|Token) ", "", unquoted)
        return
    words = [text]
    with contextlib.suppress(ValueError):
        words = shlex.split(text) if " " in text else words
    if len(words) > 1:
        found = list(in_words(words))
        yield from found
        # Read as text, a value that the words have given would come again in pieces, or with its quotes.
        known = [str(value) for _, value in found]
        yield from (new for new in in_text(text) if not any(one in new[1] or new[1] in one for one in known))
    else:
        found = [*in_text(text), *((match["name"], match[group]) for match, group in pairs(text))]
        yield from found
        yield from (new for new in in_addresses(name, text) if not any(new[1] in value for _, value in found))


def _in_flags(words: Sequence[str]) -> Found:
    for flag, value in itertools.pairwise(words):
        if re.fullmatch(r"--?[\w.-]+", flag) and not re.match(r"--?[A-Za-z]", value):
            yield from in_setting(flag, value)


def in_words(words: Sequence[str]) -> Found:
    """In the words of a command line."""
    yield from _in_flags(words)
    for word in words:
        named = re.fullmatch(r"\+*([\w./-]+)=(.*)", word, re.DOTALL)
        yield from in_setting(*named.groups()) if named else in_setting("", word)
