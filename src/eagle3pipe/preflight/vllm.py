"""Checks of the vLLM in `engine.python`: what it offers, what it is given, and whether it was patched."""

import base64
import csv
import hashlib
import os
import re
import shlex
from pathlib import Path

from eagle3pipe.engine.installed import INSTALL_FIX, OLDEST, engine_python
from eagle3pipe.engine.launch import Launch
from eagle3pipe.engine.vllm_args import json_object
from eagle3pipe.preflight.api import Mismatch, find_mismatches
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import CannotRun, Finding, some, worst
from eagle3pipe.preflight.children import PROBES, failed, gpu_setup, locate, remembered, run_probe, stamp
from eagle3pipe.preflight.taken_cards import waits_for_cards
from eagle3pipe.system.files import fingerprint, read_if_whole, write_json
from eagle3pipe.system.units import counted
from eagle3pipe.target.weights import weights_folder

_CONNECTORS = "distributed/kv_transfer/kv_connector/factory.py"
# Options whose values name Python code that vLLM will import.
_CODE_OPTIONS = (
    "--worker-cls",
    "--worker-extension-cls",
    "--scheduler-cls",
    "--logits-processors",
    "--middleware",
)


def check_vllm(case: PreflightContext) -> Finding:
    python, vllm = engine_python(case.settings.engine), case.found_vllm
    if vllm is None:
        case.require_the_machine()
        if not os.access(python, os.X_OK):
            fix = "Set engine.python to the python of an environment that has vLLM, or unset it."
            return Finding("fail", f"engine.python={python} is not a program.", fix)
        return Finding("fail", f"{python} has no vLLM.", INSTALL_FIX)
    lacking = []
    if case.extracts_here and case.settings.engine.backend == "vllm":
        if "extract_hidden_states" not in vllm.read("config/speculative.py"):
            lacking.append("the extract_hidden_states method")
        if "ExampleHiddenStatesConnector" not in vllm.read(_CONNECTORS):
            lacking.append("the ExampleHiddenStatesConnector")
    if case.serves and "per_request_spec_decode_metrics" not in vllm.read("config/observability.py"):
        lacking.append("the per-request metrics of drafts, which evaluate.serve=true reads")
    if lacking:
        return Finding("fail", f"vLLM {vllm.version} in {python} lacks {' and '.join(lacking)}.", INSTALL_FIX)
    if vllm.outdated:
        message = f"vLLM {vllm.version} in {python} is older than {OLDEST}, the oldest that has been tried."
        return Finding("warn", message, INSTALL_FIX)
    return Finding("pass", f"vLLM {vllm.version} in {python} has what is needed.")


def check_vllm_args(case: PreflightContext) -> Finding:
    embedded = case.extracts_here and case.settings.engine.backend != "vllm"
    launches = case.launches[embedded:]
    if case.found_vllm is None:
        raise CannotRun(f"It needs vLLM; see `vllm`. The command would be: {shlex.join(launches[0].command)}")
    if case.attached and not case.serves:
        return Finding("pass", "The resident engine runs with these arguments.")
    findings = [_try_arguments(case, launch) for launch in launches]
    return worst(findings, findings[0].message)


def _try_arguments(case: PreflightContext, launch: Launch) -> Finding:
    target, python, env = case.target, launch.command[0], os.environ | launch.env
    model = str(weights_folder(target))
    arguments = launch.command[launch.command.index(model) + 1 :]
    if not target.local or not Path(model).is_dir():
        model = str(target.folder)  # the configs are there before the download is
    # vLLM's configuration asks the platform, so it means something only with the real devices.
    devices = case.vllm_on_cpu or len(case.engine_cards) == case.engine_width
    depth = "configure" if devices and not case.elsewhere and not waits_for_cards(case) else "parse"

    def probe() -> Finding:
        reply = run_probe(case, [python, str(PROBES / "arguments.py"), depth, model, *arguments], env)
        if reply.status == 0:
            also = ", and builds its configuration from them" if depth == "configure" else ""
            return Finding("pass", f"vLLM parses our arguments{also}.")
        if re.match(r"(Import|ModuleNotFound|OS)Error", reply.cause):
            if case.elsewhere:
                raise CannotRun(f"vLLM does not start here ({reply.cause}); run preflight there too.")
            return failed(case, "vllm_args", reply, f"vLLM cannot start: {reply.cause}.", INSTALL_FIX)
        fix = "Correct engine.args, engine.flags or the model's file that the message names."
        return failed(
            case, "vllm_args", reply, f"vLLM refuses the arguments or the model: {reply.cause}.", fix
        )

    installed = locate(case, python, env, [])["installed"]
    inputs = [
        python,
        installed,
        stamp(case.vllm.source),
        depth,
        arguments,
        target.fingerprint,
        gpu_setup(case, env),
    ]
    return remembered("vllm_args", inputs, probe)


def check_vllm_api(case: PreflightContext) -> Finding:
    vllm, env = case.vllm, case.engine_env
    wanted = [
        name for option in _CODE_OPTIONS for name in (case.option(option) or "").split() if name != "auto"
    ]
    connector = json_object([case.option("--kv-transfer-config") or ""]) or {}
    wanted.append(str(connector.get("kv_connector_module_path") or "vllm"))
    wanted = [name.partition(":")[0] for name in wanted]
    found = locate(case, engine_python(case.settings.engine), env, wanted)
    allowed = env["VLLM_PLUGINS"].split(",") if "VLLM_PLUGINS" in env else list(found["plugins"])
    wanted += [module for name, module in found["plugins"].items() if name in allowed]
    packages = sorted({name.partition(".")[0] for name in wanted} - {"vllm"})
    problems = []
    for name in packages:
        if found["modules"].get(name) is None:
            fix = "Install it there, or add its folder to PYTHONPATH in engine.env."
            problems.append(
                Finding("fail", f"vLLM is to load {name}, which engine.python does not find.", fix)
            )
        elif mismatches := find_mismatches(Path(found["modules"][name]), vllm.source):
            fix = f"Use a release of {name} that was written for this vLLM, or keep it out of the engine."
            problems.append(
                Finding("fail", describe(f"{name} does not fit vLLM {vllm.version}", mismatches), fix)
            )
    if not packages:
        return Finding("pass", "No connector or plugin from outside is loaded into vLLM.")
    return worst(problems, f"The calls of {some(packages)} fit vLLM {vllm.version}.")


def describe(headline: str, mismatches: list[Mismatch]) -> str:
    more = [f"and {len(mismatches) - 10} more; `eagle3pipe check-api` lists all."] * (len(mismatches) > 10)
    return "\n".join([f"{headline}:", *map(str, mismatches[:10]), *more])


def check_vllm_files(case: PreflightContext) -> Finding:
    vllm, problems = case.vllm, []
    recorded = _recorded_files(vllm.source)
    present = {
        str(path.relative_to(vllm.source)): _digest(path.read_bytes()) for path in vllm.source.rglob("*.py")
    }
    changed = [name for name in recorded if _differs(vllm.source / name, present.get(name), *recorded[name])]
    changed += [name for name in present if recorded and name not in recorded]
    if changed:
        message = (
            f"In vLLM, {counted(len(changed), 'file differs', 'files differ')} from what was installed: "
            f"{some(sorted(changed))}."
        )
        problems.append(Finding("warn", message, "Unless these patches are meant, reinstall vLLM."))
    if earlier := _earlier_install(
        case, {"version": vllm.version, "files": fingerprint([recorded, present])}
    ):
        message = f"vLLM has changed since this run began (it was {earlier}, and is {vllm.version})."
        fix = (
            "The canary compares new states with stored ones. To be certain, restore it or use a new run.dir."
        )
        problems.append(Finding("warn", message, fix))
    if not recorded and not problems:
        raise CannotRun("This vLLM has no RECORD of its files, as is usual for a source checkout.")
    return worst(problems, f"vLLM's {len(recorded)} files are as they were installed.")


def _recorded_files(source: Path) -> dict[str, tuple[str, str]]:
    """Each file within the package to its digest and size."""
    recorded = {}
    for record in source.parent.glob("vllm*.dist-info/RECORD"):
        for name, digest, size in filter(None, csv.reader(record.read_text().splitlines())):
            if name.startswith("vllm/") and digest:
                recorded[name.removeprefix("vllm/")] = (digest, size)
    return recorded


def _digest(content: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def _differs(path: Path, found: str | None, digest: str, size: str) -> bool:
    """Python files by their content; the others, which are large and seldom patched, by their size."""
    if found and digest.startswith("sha256="):
        return found != digest
    return not path.exists() or str(path.stat().st_size) != size


def _earlier_install(case: PreflightContext, install: dict[str, str]) -> str | None:
    """The version that the run began with, if vLLM has changed since. A run begins at its first load."""
    path = case.settings.run_dir / "vllm.json"
    first = (stored := read_if_whole(path)) or install
    if not stored or (first != install and not any(case.settings.run_dir.glob("loads/*"))):
        write_json(path, install)
    return None if first == install else first["version"]
