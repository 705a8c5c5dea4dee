"""Each shipped dataset, as a local copy with its configurations, splits and columns, and made-up rows."""

import json

import pytest

from eagle3pipe.data.inputs import evaluation_inputs
from eagle3pipe.data.prepare import prepare_samples
from eagle3pipe.data.prompts import prepare_evaluation
from flows.config import load_settings
from flows.presets import presets


def chat(text, role="role", content="content", speakers=("user", "assistant")):
    return [{role: speakers[0], content: text}, {role: speakers[1], content: "Yes."}]


def maths(text):
    return {"question": text, "answer": "4"}


# By hub id: the configurations, the splits, and a row that asks `text`.
DATASETS = {
    "openai/gsm8k": (["main", "socratic"], ["train", "test"], maths),
    "yahma/alpaca-cleaned": (
        ["default"],
        ["train"],
        lambda text: {"instruction": text, "input": "", "output": "4"},
    ),
    "mlabonne/open-perfectblend": (
        ["default"],
        ["train"],
        lambda text: {"conversations": chat(text, "from", "value", ("human", "gpt")), "source": "maths"},
    ),
    "HuggingFaceH4/ultrachat_200k": (
        ["default"],
        ["train_sft", "test_sft", "train_gen", "test_gen"],
        lambda text: {"prompt": text, "prompt_id": "f0e3", "messages": chat(text)},
    ),
    "HuggingFaceH4/mt_bench_prompts": (
        ["default"],
        ["train"],
        lambda text: {"category": "writing", "prompt": [text, "Again."], "reference": [], "prompt_id": 7},
    ),
    "HuggingFaceH4/MATH-500": (
        ["default"],
        ["test"],
        lambda text: {
            "problem": text,
            "solution": "Add them.",
            "answer": "4",
            "subject": "Algebra",
            "level": 1,
        },
    ),
    "openai/openai_humaneval": (
        ["default"],
        ["test"],
        lambda text: {
            "task_id": "HumanEval/0",
            "prompt": text,
            "canonical_solution": "  pass",
            "test": "f()",
        },
    ),
}


def local_copy(name, folder):
    configs, splits, row = DATASETS[name]
    card = []
    for config in configs:
        files = [{"split": split, "path": f"{config}-{split}.jsonl"} for split in splits]
        card.append({"config_name": config, "data_files": files})
        for file in files:
            rows = (row(f"{config} {file['split']} {number}?") for number in range(3))
            (folder / file["path"]).write_text("".join(json.dumps(each) + "\n" for each in rows))
    (folder / "README.md").write_text(f"---\n{json.dumps({'configs': card})}\n---\n")
    return folder


@pytest.mark.parametrize(
    ("group", "name"),
    [
        (group, name)
        for group in ("data", "evaluate")
        for name in presets(group)
        if name not in ("bundled", "held_out")
    ],
)
def test_the_right_part_is_read_and_no_row_is_rejected(chatml, tmp_path, monkeypatch, group, name):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    chosen = ["+model=smollm2_135m", f"{group}={name}"]
    dataset = getattr(load_settings(chosen), group).path
    settings = load_settings([*chosen, f"{group}.path={local_copy(dataset, tmp_path)}"])
    if group == "data":
        samples = prepare_samples(settings.data, chatml.model, chatml.target, chatml.folder())
    else:
        samples = prepare_evaluation(
            settings.evaluate, settings.data, chatml.model, chatml.target, None, chatml.folder()
        )
    configs, splits, _ = DATASETS[dataset]
    part = f"{configs[0]} {splits[0 if group == 'data' else -1]} "
    assert [part in chatml.text(sample) for sample in samples] == [True] * 3
    assert not samples.summary["rejected"]


def test_another_part_of_the_evaluation_set_gives_other_prompts(tmp_path):
    copy = f"evaluate.path={local_copy('openai/gsm8k', tmp_path)}"
    parts = [[], ["evaluate.split=train"], ["evaluate.config=socratic"]]
    every = [load_settings(["+model=smollm2_135m", "evaluate=gsm8k", copy, *part]).evaluate for part in parts]
    assert len({json.dumps(evaluation_inputs(each, tmp_path / "run")) for each in every}) == 3
