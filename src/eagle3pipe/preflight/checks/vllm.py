"""Checks of the vLLM in `engine.python`: what it offers, what it is given, and whether it was patched."""

import base64
import csv
import hashlib
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from eagle3pipe.apicheck.mismatches import find_mismatches, show_mismatches
from eagle3pipe.engine.installed import INSTALL_FIX, OLDEST, engine_python
from eagle3pipe.engine.launch import Launch, launch_for, serving_launch
from eagle3pipe.engine.vllm_args import fp8_kv_settings, json_object, kv_cache_dtype
from eagle3pipe.preflight.cache import gpu_setup, remembered, stamp
from eagle3pipe.preflight.checks.gpus import waits_for_gpus
from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import CannotRun, Finding, Status, worst
from eagle3pipe.preflight.hardware import NATIVE_FP8, show_version
from eagle3pipe.preflight.probing import PROBES, failure_with_log, locate, run_probe
from eagle3pipe.system.files import fingerprint, read_if_whole, write_json
from eagle3pipe.system.units import counted, short_list
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import weights_folder

_ASK_VLLM = str(PROBES / "ask_vllm.py")
_CONNECTORS = "distributed/kv_transfer/kv_connector/factory.py"
_QUANT_FILE = "hf_quant_config.json"
# Options whose values name Python code that vLLM will import.
_CODE_OPTIONS = (
    "--worker-cls",
    "--worker-extension-cls",
    "--scheduler-cls",
    "--logits-processors",
    "--middleware",
)


def vllm_inputs(context: PreflightContext) -> list[object]:
    """What a remembered probe of vLLM depends on, besides its arguments."""
    python = engine_python(context.settings.engine)
    installed = locate(context, python, context.engine_env)["installed"]
    source = stamp(context.vllm.source.rglob("*.py"))
    return [python, installed, source, context.target.fingerprint, gpu_setup(context, context.engine_env)]


def check_vllm(context: PreflightContext) -> Finding:
    python = engine_python(context.settings.engine)
    vllm = context.found_vllm
    if vllm is None:
        context.require_the_machine()
        if not os.access(python, os.X_OK):
            fix = "Set engine.python to the python of an environment that has vLLM, or unset it."
            return Finding("fail", f"engine.python={python} is not a program.", fix)
        return Finding("fail", f"{python} has no vLLM.", INSTALL_FIX)
    lacking = []
    if context.extracts_here and context.settings.engine.backend == "vllm":
        if "extract_hidden_states" not in vllm.read("config/speculative.py"):
            lacking.append("the extract_hidden_states method")
        if "ExampleHiddenStatesConnector" not in vllm.read(_CONNECTORS):
            lacking.append("the ExampleHiddenStatesConnector")
    if context.serves and "per_request_spec_decode_metrics" not in vllm.read("config/observability.py"):
        lacking.append("the per-request metrics of drafts, which evaluate.serve=true reads")
    name = f"vLLM {vllm.version} in {python}"
    if lacking:
        return Finding("fail", f"{name} lacks {' and '.join(lacking)}.", INSTALL_FIX)
    if vllm.outdated:
        return Finding("warn", f"{name} is older than {OLDEST}, the oldest that has been tried.", INSTALL_FIX)
    return Finding("pass", f"{name} has what is needed.")


def check_vllm_args(context: PreflightContext) -> Finding:
    launches = []
    if context.extracts_here and context.settings.engine.backend == "vllm":
        launches.append(launch_for(context.settings, context.target))
    if context.serves:
        launches.append(serving_launch(context.settings, context.target, None))
    if context.found_vllm is None:
        raise CannotRun(f"It needs vLLM; see `vllm`. The command would be: {shlex.join(launches[0].command)}")
    if context.loaded_engine and not context.serves:
        return Finding("pass", "The resident engine runs with these arguments.")
    findings = [_try_arguments(context, launch) for launch in launches]
    return findings[0] if all(finding.status == "pass" for finding in findings) else worst(findings)


def _try_arguments(context: PreflightContext, launch: Launch) -> Finding:
    target = context.target
    model = weights_folder(target)
    arguments = launch.command[launch.command.index(str(model)) + 1 :]
    if not target.local or not model.is_dir():
        model = target.folder  # the configs are there before the download is
    # vLLM's configuration asks the platform, so it means something only with the real devices.
    has_devices = not context.vllm_on_gpus or len(context.engine_gpus) == context.engine_ranks
    configure = has_devices and not context.is_for_another_machine and not waits_for_gpus(context)

    def probe() -> Finding:
        command = [launch.command[0], _ASK_VLLM, "configure" if configure else "parse", str(model)]
        reply = run_probe(context, command + arguments, os.environ | launch.env)
        if reply.status == 0:
            also = ", and builds its configuration from them" if configure else ""
            return Finding("pass", f"vLLM parses our arguments{also}.")
        if not re.match(r"(Import|ModuleNotFound|OS)Error", reply.cause):
            message = f"vLLM refuses the arguments or the model: {reply.cause}."
            fix = "Correct engine.args, engine.flags or the model's file that the message names."
            return failure_with_log(context, "vllm_args", reply.output, message, fix)
        if context.is_for_another_machine:
            raise CannotRun(f"vLLM does not start here ({reply.cause}); run preflight there too.")
        message = f"vLLM cannot start: {reply.cause}."
        return failure_with_log(context, "vllm_args", reply.output, message, INSTALL_FIX)

    return remembered("vllm_args", [vllm_inputs(context), configure, arguments], probe)


def check_eagle3(context: PreflightContext) -> Finding:
    """Asks vLLM's registry of models. Only the rehearsal shows that the states then come out."""
    vllm = context.vllm
    name = f"vLLM {vllm.version}"
    architecture = context.target.architecture

    def probe() -> Finding:
        command = [engine_python(context.settings.engine), _ASK_VLLM, "eagle3", architecture]
        reply = run_probe(context, command, os.environ | context.engine_env)
        if reply.status:
            raise CannotRun(f"vLLM's code for {architecture} does not load here ({reply.cause}).")
        if not reply.answer["listed"]:
            message = f"{name} does not list {architecture!r}, so it needs a plugin or vLLM's fallback."
            fix = "Check `architectures` in config.json, or try it with preflight.rehearse=true."
            return Finding("warn", message, fix)
        if not reply.answer["supports_eagle3"]:
            message = f"In {name}, {architecture} does not support EAGLE-3."
            fix = "Use a vLLM in which it does, or engine.backend=transformers."
            return Finding("fail", message, INSTALL_FIX if vllm.outdated else fix)
        return Finding("pass", f"In {name}, {architecture} supports EAGLE-3.")

    return remembered("eagle3", vllm_inputs(context), probe)


def check_vllm_api(context: PreflightContext) -> Iterator[Finding]:
    vllm = context.vllm
    packages = _outside_packages(context)
    for name, path in packages.items():
        if path is None:
            fix = "Install it there, or add its folder to PYTHONPATH in engine.env."
            yield Finding("fail", f"vLLM is to load {name}, which engine.python does not find.", fix)
        elif mismatches := find_mismatches(Path(path), vllm.source):
            message = f"{name} does not fit vLLM {vllm.version}:\n{show_mismatches(mismatches)}"
            fix = f"Use a release of {name} that was written for this vLLM, or keep it out of the engine."
            yield Finding("fail", message, fix)
    if packages:
        yield Finding("pass", f"The calls of {short_list(list(packages))} fit vLLM {vllm.version}.")
    else:
        yield Finding("pass", "No connector or plugin from outside is loaded into vLLM.")


def _outside_packages(context: PreflightContext) -> dict[str, str | None]:
    """The packages of the connectors, plugins and workers that vLLM will load, each with its path."""
    env = context.engine_env
    named = [name for option in _CODE_OPTIONS for name in (context.vllm_option(option) or "").split()]
    connector = json_object([context.vllm_option("--kv-transfer-config") or ""]) or {}
    named.append(str(connector.get("kv_connector_module_path") or "vllm"))
    modules = [name.partition(":")[0] for name in named if name != "auto"]
    found = locate(context, engine_python(context.settings.engine), env, *modules)
    allowed = env["VLLM_PLUGINS"].split(",") if "VLLM_PLUGINS" in env else list(found["plugins"])
    modules += [module for name, module in found["plugins"].items() if name in allowed]
    packages = {module.partition(".")[0] for module in modules} - {"vllm"}
    return {name: found["modules"].get(name) for name in sorted(packages)}


def check_vllm_files(context: PreflightContext) -> Iterator[Finding]:
    vllm = context.vllm
    recorded = _recorded_files(vllm.source)
    present = {str(path.relative_to(vllm.source)): _digest(path) for path in vllm.source.rglob("*.py")}
    changed = [name for name in recorded if _differs(vllm.source / name, present.get(name), *recorded[name])]
    changed += [name for name in present if recorded and name not in recorded]
    if changed:
        files = counted(len(changed), "file differs", "files differ")
        message = f"In vLLM, {files} from what was installed: {short_list(sorted(changed))}."
        yield Finding("warn", message, "Unless these patches are meant, reinstall vLLM.")

    # The run folder keeps the install that the run began with. A run begins at its first load.
    path = context.settings.run_dir / "vllm.json"
    install = {"version": vllm.version, "files": fingerprint([recorded, present])}
    first = read_if_whole(path)
    if first != install and not (first and any(context.settings.run_dir.glob("loads/*"))):
        write_json(path, install)
    if first and first != install:
        message = f"vLLM has changed since this run began (it was {first['version']}, and is {vllm.version})."
        fix = "To be certain, restore it or use a new run.dir."
        yield Finding("warn", message, f"The canary compares new states with stored ones. {fix}")
    elif not recorded:
        raise CannotRun("This vLLM has no RECORD of its files, as is usual for a source checkout.")
    yield Finding("pass", f"vLLM's {len(recorded)} files are as they were installed.")


def _recorded_files(source: Path) -> dict[str, tuple[str, str]]:
    """Each file within the package to its digest and size."""
    recorded = {}
    for record in source.parent.glob("vllm*.dist-info/RECORD"):
        for name, digest, size in filter(None, csv.reader(record.read_text().splitlines())):
            if name.startswith("vllm/") and digest:
                recorded[name.removeprefix("vllm/")] = (digest, size)
    return recorded


def _digest(path: Path) -> str:
    digest = hashlib.sha256(path.read_bytes()).digest()
    return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")


def _differs(path: Path, found: str | None, digest: str, size: str) -> bool:
    """Compares Python files by their content, and the others, which are large and seldom patched, by size."""
    if found and digest.startswith("sha256="):
        return found != digest
    return not path.exists() or str(path.stat().st_size) != size


def check_kv_cache(context: PreflightContext) -> Finding:
    """Whether an FP8 KV cache that the checkpoint or the user asks for can run on these GPUs."""
    target = context.target
    asked = fp8_kv_settings(target)
    chosen = context.vllm_option("--kv-cache-dtype") if context.needs_vllm else None
    forced = (chosen or "").startswith("fp8")
    if forced:
        asked.append(f"--kv-cache-dtype {chosen}")
    if not asked and _has_lost_quant_file(target):
        message = f"{_QUANT_FILE} of this checkpoint is missing, so its kv_cache_quant_algo is unknown."
        return Finding("warn", message, "Download it again.")
    if not asked:
        return Finding("pass", "The checkpoint does not ask for an FP8 KV cache.")

    capability = min((gpu.capability for gpu in context.engine_gpus or context.gpus), default=None)
    sm120 = capability is not None and capability[0] == 12
    breaks = sm120 and target.uses_mla
    found = f"An FP8 KV cache is asked for ({'; '.join(asked)})"
    if breaks:
        found += ", which SM120's only MLA backend cannot run."
    else:
        found += f", on capability {show_version(capability)}." if capability else ", and no GPU is here."
    status: Status = "pass" if capability and capability >= NATIVE_FP8 and not sm120 else "warn"

    dtype = chosen or kv_cache_dtype(target)
    if not context.needs_vllm:
        instead = f" vLLM would be given --kv-cache-dtype {dtype}." if dtype else ""
        message = f"{found} The embedded engine ignores it and keeps an unquantized cache.{instead}"
        return Finding(status, message)
    if breaks and context.found_vllm and context.vllm.outdated:
        message = f"{found} vLLM {context.vllm.version} is too old for the flag that overrides it."
        return Finding("fail", message, INSTALL_FIX)
    if dtype and dtype != "auto" and not forced:
        message = f"{found} vLLM is given --kv-cache-dtype {dtype} instead; no file is edited."
        return Finding(status, message, "None is needed; `memory` counts the larger cache.")
    if breaks:
        message = f"{found} Your --kv-cache-dtype {chosen} keeps it, so decoding would fail after the load."
        return Finding("fail", message, "Remove the option, or set it to bfloat16.")
    fix = "If the load fails on it, add engine.flags.kv_cache_dtype=bfloat16." if status == "warn" else ""
    return Finding(status, f"{found} It is left to vLLM, which has FP8 backends for such attention.", fix)


def _has_lost_quant_file(target: Target) -> bool:
    """ModelOpt writes the file with every checkpoint, and a broken link shows that there was one."""
    method = str((target.text_config.get("quantization_config") or {}).get("quant_method"))
    expected = method.startswith("modelopt") or (target.local and Path(target.path, _QUANT_FILE).is_symlink())
    return expected and not (target.folder / _QUANT_FILE).exists()
