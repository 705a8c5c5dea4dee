"""Whether vLLM's source can capture this architecture's states, the last layer's included.

Releases differ in this without saying so, and one that drops the last layer fails at the first request.
"""

import ast
import re
from collections.abc import Iterator

from eagle3pipe.engine.installed import INSTALL_FIX, InstalledVllm
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import CannotRun, Finding
from eagle3pipe.preflight.ty_server import Definition, TyServer, start_ty

_MODELS = "vllm.model_executor.models"


def check_eagle3(case: PreflightContext) -> Finding:
    with start_ty({"vllm": case.vllm.source}) as ty:
        return _judge(case, ty)


def _judge(case: PreflightContext, ty: TyServer) -> Finding:
    vllm, target = case.vllm, case.target
    what = f"vLLM {vllm.version}"
    model = _implementation(vllm, ty, target.architecture)
    if model is None:
        return Finding(
            "warn",
            f"{what} does not list {target.architecture!r}, so it needs a plugin or vLLM's fallback.",
            "Check `architectures` in config.json, or try it with preflight.rehearse=true.",
        )
    if not any(base.member("supports_eagle3") for base in ty.lineage(model)):
        fix = INSTALL_FIX if vllm.outdated else "Use a vLLM in which it does, or engine.backend=transformers."
        return Finding("fail", f"In {what}, {target.architecture} does not support EAGLE-3.", fix)
    # A multimodal wrapper leaves the capturing to its language model.
    named = [node.value for node in ast.walk(model.node) if isinstance(node, ast.Constant)]
    named += target.text_config.get("architectures") or []
    inner = [name for name in map(str, named) if re.fullmatch(r"\w+ForCausalLM", name)]
    for candidate in (model, *(_implementation(vllm, ty, name) for name in inner)):
        captures = list(_captures(candidate, ty)) if candidate else []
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


def _implementation(vllm: InstalledVllm, ty: TyServer, architecture: str) -> Definition | None:
    registry = vllm.read("model_executor/models/registry.py")
    # An architecture may also be listed for embeddings; the entry for generation comes first.
    entry = re.search(rf'"{re.escape(architecture)}":\s*\(\s*"([\w.]+)",\s*"(\w+)"', registry)
    if entry is None:
        return None
    module, name = entry.groups()
    dotted = module if module.startswith("vllm.") else f"{_MODELS}.{module}"
    file = ty.add_file(f"from {dotted} import {name}\n{name}")
    (expression,) = ast.iter_child_nodes(ty.parse(file).body[-1])
    found = ty.definition(file, expression)
    if found and isinstance(found.node, ast.ClassDef):
        return found
    if {"import-not-found", "missing-module-member"} & {item.rule for item in ty.diagnostics(file)}:
        return None
    raise CannotRun(
        f"The source of {dotted}.{name} cannot be followed. preflight.rehearse=true would try it."
    )


def _stacks(classes: list[Definition], ty: TyServer) -> Iterator[Definition]:
    """The classes that these make their `self.model` of."""
    for base in classes:
        for node in ast.walk(base.node):
            match node:
                case ast.Assign([ast.Attribute(ast.Name("self"), "model") as attribute], made):
                    stack = ty.definition(base.file, made.func if isinstance(made, ast.Call) else attribute)
                    if stack and isinstance(stack.node, ast.ClassDef):
                        yield stack


def _captures(model: Definition, ty: TyServer) -> Iterator[bool]:
    """For each place where the model, its stack of layers or their ancestors capture: can it be the last?"""
    classes = ty.lineage(model)
    if stack := next(_stacks(classes, ty), None):
        classes += ty.lineage(stack)
    for file in {base.file for base in classes if base.file.stem != "interfaces"}:
        for function in ast.walk(ty.parse(file)):
            if not isinstance(function, ast.FunctionDef):
                continue
            nodes = list(ast.walk(function))
            if "aux_hidden" in function.name and ".register_forward_hook(" in ast.unparse(function):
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
