"""What `--help` says below the options: presets, the common settings, and examples."""

from flows.presets import GROUPS, describe_presets

# Each with a value that it takes. The schema has the full text, but importing it would slow every command.
_TARGET = {
    "model.path=FOLDER": "the target's weights, or a hub id",
    "run.dir=FOLDER": "where the run is kept; default: runs/<model>",
    "data.path=FILE": "your prompts or request logs: a file, folder, glob or hub dataset",
    "data.max_samples=20000": "most samples to use",
    "data.max_length=4096": "most tokens in a sample",
    "data.responses=keep": "train on the data's own answers, if the target wrote them",
}
_TRAINING = {
    "train.init_from=DRAFT": "a draft to start from: a folder or hub id",
    "train.lr=1e-4": "peak learning rate",
    "train.epochs=2": "passes over the samples",
    "train.nproc=8": "GPUs to train on",
    "shards.disk_budget=2TB": "most disk for the target's states",
}
_RUNNING = {
    "evaluate.path=FILE": "prompts to measure on; default: a held-out tenth of the data",
    "evaluate.baseline=DRAFT": "a draft to compare with",
    "evaluate.serve=true": "also measure in a real vLLM",
    "engine.backend=vllm": "run the target in vLLM, as large ones need",
    "engine.tensor_parallel_size=8": "GPUs for the target",
    "engine.keep=true": "leave the model loaded for the next command",
    "until=preflight": "stop after this stage; this one checks the job and prints its plan",
}
COMMON = {"train": _TARGET | _TRAINING | _RUNNING, "evaluate": _TARGET | _RUNNING}

_EXAMPLES = {
    "train": [
        "train +model=smollm2_135m",
        "train +model=smollm2_135m data=gsm8k data.max_samples=400 evaluate=gsm8k",
        "train +model=custom model.path=/models/mine data.path=chats.jsonl",
        "train +model=kimi_k25 hardware=sm120x8 until=preflight",
        "train +model=kimi_k25 +recipe=finetune data.path=logs/ --detach",
        "train +model=kimi_k25 train.lr=3e-4,1e-3,3e-3 --multirun",
    ],
    "evaluate": [
        "evaluate ORG/PUBLIC_DRAFT +model=kimi_k25 evaluate.path=prompts.jsonl",
        "evaluate my-draft other-draft +model=smollm2_135m evaluate=mt_bench",
    ],
}
_OVERVIEW = [
    "record http://127.0.0.1:8000 logs/",
    _EXAMPLES["train"][0],
    "status runs/smollm2_135m",
    "export runs/smollm2_135m my-draft",
]


def _examples(commands: list[str]) -> str:
    return "\n".join(["examples:", *(f"  eagle3pipe {each}" for each in commands)])


def overview() -> str:
    parts = [_presets("model"), _presets("recipe"), _examples(_OVERVIEW)]
    return "\n\n".join([*parts, "`eagle3pipe train --help` lists the common settings."])


def _presets(group: str) -> str:
    return f"{GROUPS[group]}:\n{describe_presets(group)}"


def settings_help(command: str) -> str:
    common = [f"  {example:<31}{meaning}" for example, meaning in COMMON[command].items()]
    return "\n\n".join(
        [
            *map(_presets, GROUPS),
            "\n".join(["common settings:", *common]),
            _examples(_EXAMPLES[command]),
            "After any failure, repeat the command. It keeps finished work.\n"
            "--cfg job prints every setting with its value, and docs/settings.md explains them all.",
        ]
    )
