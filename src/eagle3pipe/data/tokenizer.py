"""The target's own tokenizer, loaded as the server loads it."""

import os
import sys
from typing import Any

from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target, read_model_json


def forgo_torch() -> None:
    """For a process that needs only a tokenizer: transformers then imports in a third of the time.

    Nothing in this process can import torch afterwards.
    """
    if "torch" not in sys.modules and "transformers" not in sys.modules:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        sys.modules["torch"] = None  # type: ignore[assignment]


def load_tokenizer(target: Target, trust_remote_code: bool) -> Any:
    config = read_model_json(target.folder / "tokenizer_config.json", target.path)
    classes = config.get("auto_map") or {}
    classes = classes.get("AutoTokenizer") if isinstance(classes, dict) else classes
    if classes and not trust_remote_code and not (target.folder / "tokenizer.json").exists():
        # transformers would convert the vocabulary itself, which has given other ids than the model's code.
        raise Refusal(
            f"The tokenizer of {target.path} is Python code that comes with the model.",
            "If you trust it, set model.trust_remote_code=true.",
        )
    from transformers import AutoTokenizer
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    folder = str(target.folder)
    try:
        if classes and trust_remote_code:
            tokenizer = get_class_from_dynamic_module(classes[-1] or classes[0], folder).from_pretrained(
                folder
            )
        else:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the model's code may raise anything
        raise Refusal(
            f"The tokenizer of {target.path} does not load ({type(error).__name__}: {error}).",
            "Download its files again, and install any package that the message names.",
        ) from error
    if not tokenizer.chat_template:
        raise Refusal(
            f"{target.path} has no chat template, so nothing says how a server would prompt it.",
            "Use the instruction-tuned model, or put a chat_template.jinja into the model's folder.",
        )
    tokenizer.model_max_length = sys.maxsize  # data.max_length is the limit
    tokenizer.clean_up_tokenization_spaces = False
    return tokenizer
