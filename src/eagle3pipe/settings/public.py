"""What may be stored and shown of the settings.

A variable or a vLLM option can hold a secret under any name. So its value is kept only where it is known to
be safe, and is `***` otherwise.
"""

import json
import os
import re
from typing import Any

from eagle3pipe.system.redaction import HIDDEN, hide

# The value of a variable or option is safe if its name begins or ends with one of these.
_SAFE_BEGINNINGS = "cuda|fi|gloo|max|mkl|nccl|omp|pytorch|torch|triton|ucx"
_SAFE_ENDINGS = (
    "algo|algorithm|backend|bind|bytes|cls|convert|cpus|dir|domains|dtype|format|ids|impl|kwargs|layers|len|"
    "level|method|middleware|mode|modules|nodes|override|overrides|params|parser|path|per-prompt|plugin|"
    "plugins|policy|processors|pythonpath|quantization|revision|role|runner|seed|size|sizes|strategy|"
    "template|threshold|tokenizer|type|ac|cc|q|"
    "(attention|compilation|eplb|generation|kernel|outputs|quantization|reasoning)-config"
)
_SAFE_NAME = re.compile(rf"({_SAFE_BEGINNINGS})-.*|(.*-)?({_SAFE_ENDINGS})")
_SAFE_VALUE = re.compile(r"-?\d{1,5}(\.\d+)?[kmg]?|true|false|none|auto|\$\{oc\.env:\w+\}|", re.IGNORECASE)
_OPTION = re.compile(r"(?P<name>--[a-z][a-z\d_-]*|-[a-zA-Z]{1,3}\d?)(\.[\w.+-]+)?")
_BY_NAME = ("engine.env.", "engine.flags.", "hardware.env.")
_WORD = re.compile(r"""[^\s"'\\,:=/?&\[\]{}]{6,}+(?!\\?":)""")  # in JSON, but not a key


def public_setting(setting: str, value: Any) -> Any:
    """Return a JSON value without what may be a secret. `setting` is its dotted name, or "" for all."""
    if setting.startswith(_BY_NAME):
        return public_value(setting.split(".")[2], value)
    if setting == "engine.args" and isinstance(value, list):
        return _public_arguments(value)
    if isinstance(value, dict):
        prefix = f"{setting}." if setting else ""
        return {key: public_setting(f"{prefix}{key}", each) for key, each in value.items()}
    if isinstance(value, list):
        return [public_setting(setting, each) for each in value]
    if setting.startswith(("notify", "engine.args")):
        return public_value("", value)
    return hide(value) if isinstance(value, str) else value


def public_value(name: str, value: Any) -> Any:
    """Return the value of a variable or of a vLLM option if it is known to be safe, else `***`."""
    text = str(value)
    has_safe_name = _SAFE_NAME.fullmatch(name.lower().replace("_", "-").lstrip("-"))
    is_local_path = text.startswith("/") and os.path.lexists(text)
    is_safe = has_safe_name or _SAFE_VALUE.fullmatch(text) or is_local_path
    return value if is_safe and hide(text) == text else HIDDEN


def _public_arguments(arguments: list[Any]) -> list[str]:
    """Each value belongs to the last option before it."""
    public = []
    name = ""
    for word in map(str, arguments):
        written, equals, value = word.partition("=")
        if option := _OPTION.fullmatch(written):
            name = option["name"]
            public.append(written + equals + public_value(name, value))
        else:
            name = "" if word.startswith("-") else name  # a misspelt option
            public.append(public_value(name, word))
    return public


def withheld_words(settings: dict[str, Any]) -> list[str]:
    """Return the words that only the hidden values have, the longest first."""
    words, public_words = (
        set(_WORD.findall(json.dumps(each, ensure_ascii=False)))
        for each in (settings, public_setting("", settings))
    )
    return sorted(words - public_words, key=len, reverse=True)
