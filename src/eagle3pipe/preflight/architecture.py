"""Whether vLLM's source can capture this architecture's states, the last layer's included.

Releases differ in this without saying so, and one that drops the last layer fails at the first request.
"""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress

from eagle3pipe.engine.installed import INSTALL_FIX, InstalledVllm
from eagle3pipe.preflight.api.names import Class, Instance, Missing, Names
from eagle3pipe.preflight.api.scopes import FunctionNode, Scope, last_name
from eagle3pipe.preflight.case import Case
from eagle3pipe.preflight.check import CannotRun, Finding

_MODELS = "vllm.model_executor.models"


def check_eagle3(case: Case) -> Finding:
    vllm, target = case.vllm, case.target
    names = Names({"vllm": vllm.source})
    what = f"vLLM {vllm.version}"
    model = _implementation(vllm, names, target.architecture)
    if model is None:
        return Finding(
            "warn",
            f"{what} does not list {target.architecture!r}, so it needs a plugin or vLLM's fallback.",
            "Check `architectures` in config.json, or try it with preflight.rehearse=true.",
        )
    if not any("supports_eagle3" in base.bindings for base in names.known_bases(model)):
        fix = INSTALL_FIX if vllm.outdated else "Use a vLLM in which it does, or engine.backend=transformers."
        return Finding("fail", f"In {what}, {target.architecture} does not support EAGLE-3.", fix)
    # A multimodal wrapper leaves the capturing to its language model.
    named = [node.value for node in ast.walk(model.node) if isinstance(node, ast.Constant)]
    named += target.text_config.get("architectures") or []
    inner = [name for name in map(str, named) if re.fullmatch(r"\w+ForCausalLM", name)]
    for candidate in (model, *(_implementation(vllm, names, name) for name in inner)):
        captures = list(_captures(candidate, names)) if candidate else []
        if any(captures):
            return Finding(
                "pass", f"{what} captures the states of {target.architecture}, the last layer's too."
            )
        if captures:
            message = (
                f"{what} captures only the inputs of {target.architecture}'s layers, never the last output."
            )
            return Finding("fail", message, INSTALL_FIX)
    raise CannotRun(
        f"{what} supports EAGLE-3 for {target.architecture}, but its source does not show whether the last "
        "layer is captured. preflight.rehearse=true would."
    )


def _implementation(vllm: InstalledVllm, names: Names, architecture: str) -> Scope | None:
    registry = vllm.read("model_executor/models/registry.py")
    entries = re.findall(rf'"{re.escape(architecture)}":\s*\(\s*"([\w.]+)",\s*"(\w+)"', registry)
    anywhere = Scope(ast.Module([], []), vllm.source)
    # An architecture may also be listed for embeddings; the entry for generation comes first.
    for module, name in entries[:1]:
        dotted = module if module.startswith("vllm.") else f"{_MODELS}.{module}"
        try:
            found = names.attribute(names.import_module(dotted, 0, anywhere), name)
        except Missing:
            return None
        if not isinstance(found, Class):
            raise CannotRun(
                f"The source of {dotted}.{name} cannot be followed. preflight.rehearse=true would try it."
            )
        return found.scope
    return None


def _captures(model: Scope, names: Names) -> Iterator[bool]:
    """For each place where the model, its stack of layers or their ancestors capture: can it be the last?"""
    classes = names.known_bases(model)
    with suppress(Missing):
        if isinstance(stack := names.attribute(Instance(model), "model"), Instance):
            classes += names.known_bases(stack.scope)
    for file in {base.file for base in classes if base.file.stem != "interfaces"}:
        source = names.read(file)
        for function in ast.walk(source.node) if source else []:
            if not isinstance(function, FunctionNode):
                continue
            nodes = list(ast.walk(function))
            if "aux_hidden" in function.name and any(
                last_name(node) == "register_forward_hook" for node in nodes
            ):
                yield True  # hooks see each layer's output
            loops = [node for node in nodes if isinstance(node, ast.For)]
            end = max((loop.end_lineno or 0 for loop in loops), default=0)
            for node in nodes if loops else []:
                if layer := _captured_layer(node):
                    yield layer.lineno > end or ast.unparse(layer).endswith("+ 1")


def _captured_layer(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Compare(layer, [ast.In()], [ast.Attribute(_, "aux_hidden_state_layers")]):
            return layer
        case ast.Call(ast.Attribute(_, "_maybe_add_hidden_state"), [_, layer, *_]):
            return layer
    return None
