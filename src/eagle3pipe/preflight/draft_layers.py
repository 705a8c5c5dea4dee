"""Whether vLLM and SGLang would give a draft that the user named the same layers."""

from eagle3pipe.drafts.given import GivenDraft, find_warm_start
from eagle3pipe.drafts.layer_ids import KEY
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import Finding


def named_drafts(case: PreflightContext) -> list[GivenDraft]:
    start = case.settings.train.init_from if case.will("train") else None
    found = [find_warm_start(start, case.settings.run_dir)] if start else []
    found += case.find_given() if case.will("evaluate") else []
    return list({each.digest: each for each in found}.values())


def check_draft_layers(case: PreflightContext) -> Finding:
    drafts, target = named_drafts(case), case.target
    if doubts := [doubt for each in drafts if (doubt := each.layer_doubt(target))]:
        return Finding(
            "warn",
            " ".join(doubts),
            "`eagle3pipe export` writes them for either server. If it was trained on others, put those under "
            f"{KEY} at the top of a copy of its config.json.",
        )
    return Finding(
        "pass", " ".join(f"{each.source} reads layers {each.layer_ids(target)}." for each in drafts)
    )
